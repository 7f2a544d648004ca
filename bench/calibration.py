"""Quality and time of calibration, beside llm-compressor and AutoRound on the same tokens.

    python bench/calibration.py MODEL CALIBRATION_TEXT SCORED_TEXT nvfp4:tightbit int4:plain

Each peer needs an environment of its own, in which tightbit need not be installed.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

Model = Any
Method = Callable[[Model, str, Tensor], None]

GROUP = 64


def ours(calibration: Callable[[Tensor], dict[str, Any]]) -> Method:
    def run(model: Model, format: str, windows: Tensor) -> None:
        import tightbit as tb

        format, _, bits = format.partition("@")
        block = (1, GROUP) if format == "int4" else None
        options = calibration(windows) | ({"bits": float(bits)} if bits else {})
        tb.quantize_model(model, format, block=block, activations=None, **options)

    return run


def llm_compressor(compensates: bool, is_weighted: bool) -> Method:
    def run(model: Model, format: str, windows: Tensor) -> None:
        from compressed_tensors.quantization import preset_name_to_scheme
        from datasets import Dataset
        from llmcompressor import oneshot
        from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

        scheme = preset_name_to_scheme("NVFP4A16" if format == "nvfp4" else "W4A16", ["Linear"])
        if format == "int4":
            scheme.weights.group_size = GROUP
        if is_weighted:
            weighted = "nvfp4_expanded_imatrix" if format == "nvfp4" else "imatrix_mse"
            scheme.weights.observer = weighted
        modifier = GPTQModifier if compensates else QuantizationModifier
        rows = {"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()}
        oneshot(
            model=model,
            dataset=Dataset.from_dict(rows),
            recipe=modifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
            num_calibration_samples=len(windows),
            max_seq_length=windows.shape[1],
        )

    return run


def auto_round(**recipe: Any) -> Method:
    def run(model: Model, format: str, windows: Tensor) -> None:
        from auto_round import AutoRound

        dtype = model.dtype
        AutoRound(
            model,
            transformers.AutoTokenizer.from_pretrained(model.name_or_path),
            scheme="NVFP4" if format == "nvfp4" else "W4A16",
            group_size=16 if format == "nvfp4" else GROUP,
            act_bits=16,
            # Left at NVFP4's own, this would set those bits back to 4.
            act_data_type="float",
            dataset=list(windows.split(1)),
            nsamples=len(windows),
            seqlen=windows.shape[1],
            device_map=str(model.device),
            **{"amp": model.device.type != "cpu"} | recipe,
        ).quantize()
        model.to(dtype)

    return run


METHODS: dict[str, Method] = {
    "plain": ours(lambda windows: {}),
    "tightbit": ours(lambda windows: {"calibration": windows}),
    "auto": ours(lambda windows: {"calibration": "auto", "calibration_tokens": windows.numel()}),
    "llmc-gptq": llm_compressor(compensates=True, is_weighted=False),
    "llmc-imatrix": llm_compressor(compensates=False, is_weighted=True),
    "llmc-imatrix-gptq": llm_compressor(compensates=True, is_weighted=True),
    "autoround": auto_round(),
    "autoround-light": auto_round(iters=50, lr=5e-3),
    "autoround-light-amp": auto_round(iters=50, lr=5e-3, amp=True),
}


def windows_of(tokenizer: Any, file: Path, count: int, length: int) -> Tensor:
    """Spread evenly over the text."""
    ids = tokenizer(file.read_text(), return_tensors="pt", verbose=False).input_ids[0]
    whole = ids[: len(ids) // length * length].view(-1, length)
    if len(whole) < count:
        raise SystemExit(f"{file} has only {len(whole)} windows")
    return whole[torch.arange(count) * len(whole) // count]


@torch.no_grad()
def hidden_states(model: Model, windows: Tensor) -> Tensor:
    batches = windows.to(model.device).split(4)
    return torch.cat([model.base_model(ids, use_cache=False)[0] for ids in batches])


@torch.no_grad()
def head_of(model: Model, windows: Tensor) -> Tensor:
    """The matrix that gives the logits. Some models, such as Granite, scale their head's output."""
    ids = windows[:1, :16].to(model.device)
    head: Tensor = model.get_output_embeddings().weight
    logits, products = model(ids).logits.float(), (hidden_states(model, ids) @ head.T).float()
    scale = logits.norm() / products.norm()
    if (logits - scale * products).norm() > 0.01 * logits.norm():
        raise SystemExit("this model's logits are no multiple of its head's output")
    return head * scale


@torch.no_grad()
def divergence(head: Tensor, expected: Tensor, actual: Tensor) -> float:
    """The mean KL divergence of the next token's distribution."""
    total = 0.0
    for pair in zip(expected, actual, strict=True):
        p, q = ((hidden @ head.T).float().log_softmax(-1) for hidden in pair)
        total += float((p.exp() * (p - q)).sum(-1).mean())
    return total / len(expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("scored", type=Path)
    parser.add_argument("runs", nargs="+", help=f"FORMAT[@BITS]:METHOD, from {', '.join(METHODS)}")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--scored-windows", type=int, default=40)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cache", type=Path, help="keeps the float model's hidden states")
    options = parser.parse_args()

    def load() -> Model:
        dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
        model: Model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        return model.to(options.device)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    windows = windows_of(tokenizer, options.calibration, options.windows, options.length)
    scored = windows_of(tokenizer, options.scored, options.scored_windows, options.length)
    if options.cache and options.cache.exists():
        expected = torch.load(options.cache)
    else:
        expected = hidden_states(load(), scored)
        if options.cache:
            torch.save(expected, options.cache)
    for run in options.runs:
        format, method = run.split(":")
        model = load()
        head = head_of(model, scored)
        start, cpu_start = time.perf_counter(), time.process_time()
        METHODS[method](model, format, windows)
        times = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
        kl = divergence(head, expected, hidden_states(model.to(options.device), scored))
        print(json.dumps({"run": run, "kl": kl} | times), flush=True)


if __name__ == "__main__":
    main()
