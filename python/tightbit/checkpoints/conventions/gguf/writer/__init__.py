"""Makes the keys and the tensors of a GGUF file. What llama.cpp would not compute is refused."""
