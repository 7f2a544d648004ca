"""The time and the GPU memory that calibration takes on a model of Llama-3-8B's size.

Its weights and tokens are random, and it stays in the host's memory.
"""

import argparse
import time

import torch
import transformers

import tightbit as tb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--windows", type=int, default=128)
    parser.add_argument("--length", type=int, default=2048)
    options = parser.parse_args()

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=options.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = model.cpu()
    windows = torch.randint(config.vocab_size, (options.windows, options.length))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()

    start = time.perf_counter()
    tb.quantize_model(model, options.format, calibration=windows, calibration_device="cuda")
    seconds = time.perf_counter() - start
    allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(f"{seconds:.0f} s, {allocated / 1e9:.1f} GB allocated, {reserved / 1e9:.1f} GB reserved")


if __name__ == "__main__":
    main()
