"""Reads GGUF files: their tensors, and the configuration and tokenizer in their keys."""
