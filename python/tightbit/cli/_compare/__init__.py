"""`tightbit compare`: which format to run a model in, on this machine."""
