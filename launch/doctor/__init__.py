"""`flagline doctor`."""
