"""`tightbit bench`: each kernel beside its baselines and its floor."""
