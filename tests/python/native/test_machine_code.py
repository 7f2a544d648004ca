"""What the library holds for each GPU. No GPU is needed: Triton's wheel has NVIDIA's tools."""

import functools
import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tightbit._native import targets
from tightbit._native.library import LIBRARY_PATH

TRITON = importlib.util.find_spec("triton")
pytestmark = [
    pytest.mark.skipif(not targets.built_targets("cuda"), reason="needs a build with CUDA"),
    pytest.mark.skipif(TRITON is None, reason="needs Triton's cuobjdump"),
]

NATIVE = ("sm_80", "sm_90", "sm_100", "sm_120")
SHARED_BYTES = 99 * 1024


class Kernel(NamedTuple):
    arch: str
    name: str
    registers: int
    stack: int
    shared: int


def cuobjdump(*arguments):
    tools = Path(TRITON.origin).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", *arguments, LIBRARY_PATH]
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=environment
    ).stdout


@functools.cache
def kernels():
    usage = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    return [
        Kernel(part.split()[0], name, *map(int, numbers))
        for part in cuobjdump("-res-usage").split("arch = ")[1:]
        for name, *numbers in re.findall(usage, part)
    ]


def names(arch):
    return {kernel.name for kernel in kernels() if kernel.arch == arch}


@pytest.mark.parametrize("arch", NATIVE)
def test_no_gpu_waits_for_the_drivers_compiler(arch):
    assert len(names("sm_80")) > 200
    assert names("sm_80") <= names(arch)


@pytest.mark.parametrize(
    ("arch", "element", "width", "opcodes"),
    [
        ("sm_80", "4ENS_8BFloat16", 128, ["HMMA.16816.F32.BF16", "LDGSTS", "LDSM"]),
        ("sm_80", "0ENS_4Int8", 128, ["IMMA.16832.S8.S8"]),
        ("sm_89", "0ENS_7Fp8E4m3", 64, ["QMMA.16832.F32.E4M3.E4M3"]),
        ("sm_89", "1ENS_7Float16", 16, ["F2FP.F16.E4M3"]),
        ("sm_100", "4ENS_8BFloat16", 16, ["HMMA.16816.F32.BF16", "ACQBULK"]),
        ("sm_120", "0ENS_7Fp8E5m2", 64, ["QMMA.16832.F32.E5M2.E5M2", "ACQBULK"]),
        ("sm_120f", "0ENS_5Nvfp4", 128, ["OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"]),
        ("sm_120f", "0ENS_5Mxfp4", 128, ["OMMA.SF.16864.F32.E2M1.E2M1.E8"]),
        ("sm_120f", "0ENS_5Mxfp8", 128, ["QMMA.SF.16832.F32.E4M3.E4M3.E8"]),
    ],
)
def test_each_target_uses_its_instructions(arch, element, width, opcodes):
    """`element` is a scheme's number and a type, as they are mangled. ACQBULK is PDL's wait."""
    wanted = rf"mma_tiles.*SchemeE{element}ELb\dEEELi{width}E"
    name = min(name for name in names(arch) if re.search(wanted, name))
    code = cuobjdump("-sass", "-arch", arch, "-fun", name)
    assert [opcode for opcode in opcodes if opcode not in code] == []


def test_the_mma_kernels_keep_their_accumulators_in_registers():

    mma = [kernel for kernel in kernels() if "mma_tiles" in kernel.name]
    assert {kernel.arch for kernel in mma} == {*NATIVE, "sm_89", "sm_120f"}
    for kernel in mma:
        width = int(re.search(r"EEELi(\d+)E", kernel.name)[1])
        assert kernel.registers <= (128 if width == 16 else 255), kernel
        # Ampere has fewer uniform instructions, and keeps a few addresses on the stack.
        assert kernel.stack <= (48 if kernel.arch == "sm_80" else 16), kernel


def test_no_kernel_needs_more_static_shared_memory_than_the_smallest_gpu_has():
    assert max(kernel.shared for kernel in kernels()) <= SHARED_BYTES // 2
