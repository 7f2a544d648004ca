"""quantize and dequantize, between 16-bit floats and codes, against the copy floor."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tightbit import QuantizedTensor
from tightbit._native.targets import capped
from tightbit._tuning.timing import Contender, rotation
from tightbit.cli._bench import fused, ggml
from tightbit.cli._bench.measure import (
    Baselines,
    Entry,
    Measurement,
    measure,
    random_bytes,
    random_floats,
)
from tightbit.cli._bench.plan import SLICED_COLUMNS, Case

_BAND_ROWS = 128
"""A multiple of the rows of every block."""
_OUTLIER = 8.0
_PAGE_BYTES = 4096
_COMPILED_ERROR = 0.02
"""The compiler's codes may differ from ours by a step here and there."""
_BASELINE_ERROR = 1.25
"""Another encoder's result is right if its error is within this multiple of ours."""


def time_conversion(case: Case, device: torch.device) -> Measurement:
    """The reference is the CPU's plainest kernel on three bands of rows: the bits must agree."""
    encode, cpu = fused.ours(case, device), torch.device("cpu")

    def decode(codes: QuantizedTensor) -> torch.Tensor:
        return codes.dequantize(torch.float16 if case.to_float16 else torch.bfloat16)

    inputs = [random_floats(*case.shape, device) for _ in range(fused.input_count(case))]
    x = inputs[0]
    x[-1, -1] = _OUTLIER  # The bands hold the largest value, so a scale for the whole is theirs.
    rows = _sample_bands(len(x)).to(device)
    with capped("cpu", "portable"):
        expected = decode(fused.ours(case, cpu)([each[rows].cpu() for each in inputs]).codes)

    def is_right(values: torch.Tensor) -> bool:
        return torch.equal(values[rows].cpu(), expected)

    def is_close(out: fused.Output) -> bool:
        error = torch.dist(decode(out.codes)[rows].cpu().float(), expected.float())
        return bool(error <= _COMPILED_ERROR * expected.float().norm())

    def encoder(copies: list[list[torch.Tensor]]) -> Entry:
        return Entry(Contender(encode, copies), lambda out: is_right(decode(out.codes)))

    codes, residual = encode(inputs)
    if case.on_one_thread:
        with _one_thread():
            ours = encoder(rotation(inputs, device))
            return measure(case, device, ours, {ggml.NAME: _ggml(x, codes)})
    reads_twice = case.group == "quantize" and case.pair.w.reads_twice
    floats = len(inputs) + reads_twice + (residual is not None)
    baselines: Baselines = {"copy floor": _copy_floor(floats * x.nbytes + codes.nbytes, device)}
    if case.into_out:
        pairs = [(each, torch.zeros_like(x)) for each in rotation(codes, device)]
        filler = Contender(lambda pair: pair[0].dequantize(x.dtype, out=pair[1]), pairs)
        return measure(case, device, Entry(filler, is_right), baselines)
    if case.group == "dequantize":
        if device.type == "cpu":
            # The floor writes to memory that is mapped already. This, like ours, writes to new.
            baselines["clone"] = Entry(Contender(torch.clone, rotation(x, device)))
        ours = Entry(Contender(decode, rotation(codes, device)), is_right)
        return measure(case, device, ours, baselines)
    copies = rotation(inputs, device)
    ours = encoder(copies)
    if case.view is not None:
        baselines["aligned"] = ours
        ours = encoder([[_misaligned(copy[0], case.view)] for copy in copies])
    if case.beside_compiler:
        compiled = Contender(fused.compiled(case, device), copies)
        baselines["torch.compile"] = Entry(compiled, is_close)
    return measure(case, device, ours, baselines)


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _ggml(x: torch.Tensor, ours: QuantizedTensor) -> Entry | str:
    library = ggml.library()
    if isinstance(library, str):
        return library

    def error(data: torch.Tensor) -> float:
        return float(torch.dist(QuantizedTensor(ours.format, ours.shape, data).dequantize(), x))

    return Entry(
        ggml.encoder(library, x, ours),
        lambda data: error(data) <= _BASELINE_ERROR * error(ours.data),
    )


def _misaligned(x: torch.Tensor, view: str) -> torch.Tensor:
    """The same values, within a larger tensor."""
    rows = x if view == SLICED_COLUMNS else x.flatten()
    return torch.nn.functional.pad(rows, (1, 15))[..., 1:-15].view(x.shape)


def _sample_bands(rows: int) -> torch.Tensor:
    band = torch.arange(rows) // _BAND_ROWS
    last = (rows - 1) // _BAND_ROWS
    return ((band == 0) | (band == last // 2) | (band == last)).nonzero().flatten()


def _copy_floor(moved_bytes: int, device: torch.device) -> Entry:
    # A ragged size would put the driver on a slower copy, and so flatter our kernel.
    size = max(moved_bytes // 2 // _PAGE_BYTES, 1) * _PAGE_BYTES
    sources = rotation(random_bytes(size, device), device)
    buffers = [(source.clone(), source) for source in sources]
    return Entry(Contender(lambda pair: pair[0].copy_(pair[1]), buffers))
