"""Chooses the layers of a model to quantize, and swaps them."""
