"""The blocks that `optimize` fuses: each one's proof, and its fused form."""
