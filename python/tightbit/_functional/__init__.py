"""The functions on tensors: quantize, the fused ops, linear and explain."""
