set(tightbit_has_cuda OFF)
