"""Quantized tensors and packed weights, and the checks of what they are made from."""
