"""`tightbit bench`: each kernel beside its peers and its floor."""
