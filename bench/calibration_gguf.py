"""Calibrated GGUF files beside those of llama-quantize, scored by llama-perplexity.

    python bench/calibration_gguf.py MODEL CALIBRATION_TEXT SCORED_TEXT FOLDER q4_0 q4_k_m

Both sides calibrate on the same tokens. A format is given to the layers alone, so both files have
the same size. A mixture such as q4_k_m is llama.cpp's own, and tightbit gets its size as a budget.
FOLDER keeps the files and the float model's logits, which take gigabytes, for later runs.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import gguf
import transformers
from calibration import windows_of

import tightbit as tb

LENGTH = 512
FLOATS = ("F32", "F16", "BF16")


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(done.stderr[-2000:])
    return done.stdout + done.stderr


def bits_of(file: Path) -> float:
    """For each quantized weight."""
    tensors = [t for t in gguf.GGUFReader(file).tensors if t.tensor_type.name not in FLOATS]
    return 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, folder = options, options.folder
        self.floats, self.logits = folder / "floats.gguf", folder / "floats.logits"
        self.text, self.matrix = folder / "calibration.txt", folder / "imatrix.gguf"
        folder.mkdir(parents=True, exist_ok=True)
        if self.matrix.exists():
            return
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        scored = folder / "scored.txt"
        texts = [
            (self.text, options.calibration, options.windows),
            (scored, options.scored, options.scored_windows),
        ]
        for file, source, count in texts:
            # Tokens may merge across the joins, so one more window follows.
            ids = windows_of(tokenizer, source, count + 1, LENGTH).flatten()
            file.write_text(tokenizer.decode(ids[: count * LENGTH + LENGTH // 8]))
        tb.save(tb.load(options.model), self.floats, force=True)
        self.score(self.floats, "--file", scored)
        self.llama(
            "imatrix",
            "--model",
            self.floats,
            "--file",
            self.text,
            "--output",
            self.matrix,
            "--no-ppl",
        )

    def llama(self, program: str, *arguments: object) -> str:
        common = ("--ctx-size", LENGTH, "--batch-size", LENGTH, "--threads", self.options.threads)
        return run(self.options.llama_cpp / f"llama-{program}", *arguments, *common)

    def score(self, file: Path, *arguments: object) -> str:
        return self.llama(
            "perplexity", "--model", file, "--kl-divergence-base", self.logits, *arguments
        )

    def theirs(self, format: str) -> Path:
        file = self.options.folder / f"llama-{format}.gguf"
        tensors = gguf.GGUFReader(self.floats).tensors
        table = next(t.tensor_type.name for t in tensors if t.name == "token_embd.weight")
        pure = ("--pure", "--token-embedding-type", table, "--leave-output-tensor")
        flags = ("--imatrix", self.matrix, *(pure if format in tb.formats() else ()))
        if not file.exists():
            program = self.options.llama_cpp / "llama-quantize"
            run(program, *flags, self.floats, file, format.upper(), self.options.threads)
        return file

    def ours(self, format: str, side: str) -> Path:
        file = self.options.folder / f"{side}-{format}.gguf"
        flags: list[object] = ["--format", format]
        if format not in tb.formats():
            flags = ["--bits", bits_of(self.theirs(format))]
        given = {"tightbit": self.text, "tightbit-imatrix": self.matrix, "tightbit-auto": "auto"}
        flags += [
            "--calibration",
            given[side],
            "--calibration-tokens",
            self.options.windows * LENGTH,
        ]
        run(
            sys.executable,
            "-m",
            "tightbit",
            "quantize",
            self.options.model,
            *flags,
            "--output",
            file,
            "--force",
        )
        return file

    def measure(self, format: str, side: str) -> dict[str, object]:
        file = self.theirs(format) if side == "llama" else self.ours(format, side)
        found = re.search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", self.score(file, "--kl-divergence"))
        assert found is not None
        sizes = {"bits": bits_of(file), "bytes": file.stat().st_size}
        return {
            "format": format,
            "side": side,
            "kl": float(found[1]),
            "error": float(found[2]),
        } | sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("calibration", "scored", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("formats", nargs="*")
    sides = ["llama", "tightbit", "tightbit-imatrix", "tightbit-auto"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides[:2])
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--scored-windows", type=int, default=40)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    bench = Bench(options)
    for format in options.formats:
        for side in options.sides:
            print(json.dumps(bench.measure(format, side)), flush=True)


if __name__ == "__main__":
    main()
