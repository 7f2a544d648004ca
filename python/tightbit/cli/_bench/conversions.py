"""quantize and dequantize, between 16-bit floats and codes, against the copy floor."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tightbit import QuantizedTensor
from tightbit._targets import built_targets, capped
from tightbit._timing import Contender, rotation
from tightbit.cli._bench import ggml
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
_PEER_ERROR = 1.25
"""Another encoder's result is right if its error is within this multiple of ours."""


def time_conversion(case: Case, device: torch.device) -> Measurement:
    """The reference is the CPU's plainest kernel on three bands of rows: the bits must agree."""
    encode = case.pair.w.quantize

    def decode(codes: QuantizedTensor) -> torch.Tensor:
        return codes.dequantize(torch.float16 if case.to_float16 else torch.bfloat16)

    x = random_floats(*case.shape, device)
    x[-1, -1] = _OUTLIER  # The bands hold the largest value, so a scale for the whole is theirs.
    rows = _sample_bands(len(x)).to(device)
    with capped("cpu", built_targets("cpu")[0]):
        expected = decode(encode(x[rows].cpu()))

    def is_right(values: torch.Tensor) -> bool:
        return torch.equal(values[rows].cpu(), expected)

    def encoder(inputs: list[torch.Tensor]) -> Entry:
        return Entry(Contender(encode, inputs), lambda out: is_right(decode(out)))

    codes = encode(x)
    if case.on_one_thread:
        with _one_thread():
            return measure(case, device, encoder(rotation(x, device)), {ggml.NAME: _ggml(x, codes)})
    reads = 1 + (case.group == "quantize" and case.pair.w.reads_twice)
    baselines: Baselines = {"copy floor": _copy_floor(reads * x.nbytes + codes.nbytes, device)}
    if case.group == "dequantize":
        ours = Entry(Contender(decode, rotation(codes, device)), is_right)
    elif case.view is None:
        ours = encoder(rotation(x, device))
    else:
        copies = rotation(x, device)
        ours = encoder([_misaligned(copy, case.view) for copy in copies])
        baselines["aligned"] = encoder(copies)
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
        ggml.encoder(library, x, ours), lambda data: error(data) <= _PEER_ERROR * error(ours.data)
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
