"""`flagline demo`."""
