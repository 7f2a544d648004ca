"""`tightbit check`."""
