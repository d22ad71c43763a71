"""Starting ranks, and the `flagline` command."""
