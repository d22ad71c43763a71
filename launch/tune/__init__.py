"""`flagline tune`."""
