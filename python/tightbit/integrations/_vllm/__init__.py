"""What `--quantization tightbit` runs. The package `tightbit_vllm` leads here.

vLLM's models know where each stored matrix goes: which are fused, permuted, and cut for a rank.
tightbit's readers know what its bytes mean. So a model's own `load_weights` is given stand-ins with
the shapes of floats, and the copies that it makes of them say which rows and columns to pack.

Only `loader` and `methods` import vLLM.
"""
