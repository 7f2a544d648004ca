"""Runs clang-tidy on a build's C++ and CUDA sources: `tidy.py BUILD [PART_OF_A_PATH ...]`."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# clang-tidy chases pointers through a large heap, which huge pages make about a fifth faster.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ}


def cuda_flags() -> list[str]:
    """clang cannot read nvcc's command lines. Its host pass parses the kernels too."""
    toolkit = Path(shutil.which("nvcc") or "").resolve().parent.parent
    return [
        *("-x", "cuda", "--cuda-host-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}"),
        *("-std=c++20", f"-I{ROOT}/include", f"-I{ROOT}/src", "-Wno-unknown-cuda-version"),
        *("-isystem", f"{toolkit}/include/cccl"),
    ]


def check(build: str, source: str) -> bool:
    flags = ["--", *cuda_flags()] if source.endswith(".cu") else ["-p", build]
    command = ["clang-tidy", "--quiet", source, *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=ENVIRONMENT)
    if result.returncode != 0:
        print(result.stdout, result.stderr, sep="", flush=True)
    return result.returncode == 0


def main(build: str, *parts: str) -> int:
    commands = json.loads((Path(build) / "compile_commands.json").read_text())
    sources = sorted({entry["file"] for entry in commands})
    sources = [source for source in sources if not parts or any(part in source for part in parts)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(lambda source: check(build, source), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if sources and clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
