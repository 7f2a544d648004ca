"""linear on a packed weight, against the read floor and others' matmuls."""

from collections.abc import Callable
from functools import cached_property, partial

import torch

from tightbit import Explanation, PackedWeight, QuantizedTensor, explain, linear, pack, quantize
from tightbit._functional.explain import plan
from tightbit._native.formats import BY_NAME
from tightbit._native.library import ops
from tightbit._tuning.timing import Contender, rotation
from tightbit.cli._bench import ggml, rivals
from tightbit.cli._bench.measure import (
    TORCH,
    Baselines,
    Entry,
    Measurement,
    measure,
    random_bytes,
    random_floats,
)
from tightbit.cli._bench.plan import Case, Pair, Shape
from tightbit.cli._bench.rounded_weights import rounded_values
from tightbit.compat import _fp4
from tightbit.compat._fp4_runner import gemm_arguments
from tightbit.compat.trtllm import fp4_gemm

_SAMPLED_TOKENS = 64
_SAMPLED_CHANNELS = 256
GGUF_GROUP = 32
"""So many weights may share an offset, whose rounding is an error in each of them."""
_PER_TENSOR = "per-tensor _scaled_mm"
"""torch's fastest 8-bit matmul."""
_TOO_SLOW = "it is too slow to time on a CPU"
RIVALS_SLACK = 8
"""Some rivals add their partial sums in bf16. A misread weight is still far beyond this."""


class Weights:
    """One random weight, in the form that each contender takes. It serves every M."""

    def __init__(self, pair: Pair, shape: Shape, device: torch.device) -> None:
        self.device = device
        self.channels = sample_channels(shape[0], device)
        self.dense = rotation(random_floats(*shape, device), device)
        self.quantized = pair.w.quantize(self.dense[0])
        self.sampled_values = self.quantized.dequantize()[self.channels]
        self._activations = None if pair.x is None else pair.x.format
        self.rivals = rivals.entrants(self.quantized, pair)

    @cached_property
    def packed(self) -> list[PackedWeight]:
        return rotation(pack(self.quantized, activations=self._activations), self.device)

    @cached_property
    def sampled_rounded(self) -> torch.Tensor | None:
        values = rounded_values(self.quantized)
        return None if values is None else values[self.channels]

    @cached_property
    def swizzled(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return rotation(_swizzled(self.dense[0], self.quantized), self.device)

    @cached_property
    def standard(self) -> list[QuantizedTensor]:
        return rotation(self.quantized, self.device)

    @cached_property
    def per_tensor(self) -> list[QuantizedTensor]:
        return rotation(quantize(self.dense[0], "fp8_e4m3", block="tensor"), self.device)

    @cached_property
    def int8_by_row(self) -> list[QuantizedTensor]:
        return rotation(quantize(self.dense[0], "int8"), self.device)

    @cached_property
    def plain_bytes(self) -> list[torch.Tensor]:
        return rotation(random_bytes(self.quantized.nbytes, self.device), self.device)

    @cached_property
    def in_ggml(self) -> ggml.Weights | str:
        library = ggml.library()
        if isinstance(library, str):
            return library
        return ggml.Weights(library, self.quantized, len(self.packed))


class Reference:
    """The float64 product on a sample of tokens and channels, with a bound for each element.

    The bound allows for rounding the output to bf16, and for an error in each term: in proportion
    to the largest of each `group` of weights.
    """

    def __init__(
        self, x: torch.Tensor, sampled_w: torch.Tensor, channels: torch.Tensor, group: int = 1
    ) -> None:
        self._tokens = _sample(len(x), _SAMPLED_TOKENS, x.device)
        self._channels = channels
        a, b = x[self._tokens].double(), sampled_w.double().t()
        self._expected = a @ b
        sizes = b.unflatten(0, (-1, group)).abs().amax(1).repeat_interleave(group, 0)
        self._bound = 2**-7 * self._expected.abs() + 2**-6 * (a.square() @ sizes.square()).sqrt()

    def __call__(self, out: torch.Tensor, slack: int = 1) -> bool:
        return bool((self._errors(out).abs() <= slack * self._bound).all())

    def relative_error(self, out: torch.Tensor) -> float:
        """Of the whole sample, as a ratio of root mean squares."""
        return float(self._errors(out).norm() / self._expected.norm())

    def _errors(self, out: torch.Tensor) -> torch.Tensor:
        return out[self._tokens][:, self._channels].double() - self._expected


def torch_linear(x: torch.Tensor, dense: list[torch.Tensor], channels: torch.Tensor) -> Entry:
    return Entry(
        Contender(lambda w: torch.nn.functional.linear(x, w), dense),
        Reference(x, dense[0][channels], channels),
    )


def time_product(case: Case, weights: Weights) -> Measurement:
    assert case.tokens is not None
    floats = random_floats(case.tokens, case.shape[1], weights.device)
    x = floats if case.pair.x is None else case.pair.x.quantize(floats)
    values = x if isinstance(x, torch.Tensor) else x.dequantize()
    group = GGUF_GROUP if weights.quantized.scale is None else 1
    reference = Reference(values, weights.sampled_values, weights.channels, group)

    baselines: Baselines = {}
    if case.group != "prefill":
        baselines["read floor"] = Entry(Contender(ops.read_floor.default, weights.plain_bytes))
    baselines[TORCH] = torch_linear(floats, weights.dense, weights.channels)
    if case.pair.torch_matmul is not None and isinstance(x, QuantizedTensor):
        baselines[case.pair.torch_matmul] = TORCH_MATMULS[case.pair.torch_matmul](
            x, weights, reference
        )
    elif weights.device.type == "cpu" and (case.group, case.activations) == ("prefill", "int8"):
        baselines["_int_mm"] = _int8_by_row(floats, weights)
    if case.group == "mid" and case.pair.torch_matmul and case.pair.w.block == "row":
        baselines[_PER_TENSOR] = _per_tensor(floats, weights)
    for rival in weights.rivals:
        theirs, is_right = rival.contender(x), partial(reference, slack=RIVALS_SLACK)
        baselines[rival.name] = theirs if isinstance(theirs, str) else Entry(theirs, is_right)
    if case.pair.is_fp4_gemm and isinstance(x, QuantizedTensor):
        ours, kernel = _fp4_gemm(floats, x, weights)
    elif case.activations == "int8" and case.pair.x and ggml.has_format(case.pair.w.format):
        # ggml quantizes the activations within its call, so we do too.
        baselines[ggml.NAME] = _ggml(floats, weights)
        name, block = case.pair.x.format, case.pair.x.block
        ours = Contender(
            lambda w: linear(floats, w, activations=name, activation_block=block), weights.packed
        )
        kernel = explain(floats, weights.packed[0], activations=name, activation_block=block)
    else:
        rounds = case.pair.round_weights
        ours = Contender(lambda w: linear(x, w, round_weights=rounds), weights.packed)
        kernel = explain(x, weights.packed[0], round_weights=rounds)
        if rounds and "w4a8" in kernel.kernel and weights.sampled_rounded is not None:
            reference = Reference(values, weights.sampled_rounded, weights.channels)
    return measure(case, weights.device, Entry(ours, reference), baselines, kernel)


def _ggml(floats: torch.Tensor, weights: Weights) -> Entry | str:
    """It quantizes the activations to INT8, in blocks as long as the weight's."""
    if isinstance(weights.in_ggml, str):
        return weights.in_ggml
    block = BY_NAME[weights.quantized.format].default_block
    rounded = quantize(floats, "int8", block=block).dequantize()
    return Entry(
        weights.in_ggml.multiplier(floats),
        Reference(rounded, weights.sampled_values, weights.channels, GGUF_GROUP),
    )


def _fp4_gemm(
    floats: torch.Tensor, x: QuantizedTensor, weights: Weights
) -> tuple[Contender, Explanation]:
    assert x.global_scale is not None and weights.quantized.global_scale is not None
    alpha = x.global_scale * weights.quantized.global_scale
    codes, scale = _swizzled(floats, x)
    first, first_scale = weights.swizzled[0]
    operands = (codes, first, scale, first_scale, alpha)
    kernel = plan(gemm_arguments("bench", operands, False, torch.bfloat16)).explanation()
    return Contender(
        lambda w: fp4_gemm(codes, w[0], scale, w[1], alpha, False, torch.bfloat16), weights.swizzled
    ), kernel


def _swizzled(values: torch.Tensor, like: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales of `like`, which is `values` in NVFP4, as `fp4_gemm` takes them."""
    return _fp4.quantize("bench", values, _fp4.NVFP4, like.global_scale, swizzled=True)


def _int_mm(x: QuantizedTensor, weights: Weights, reference: Reference) -> Entry | str:
    if x.device.type == "cuda" and x.shape[0] <= 16:
        return "it needs M above 16"
    return _integer_product(x, weights.standard, reference)


def _int8_by_row(floats: torch.Tensor, weights: Weights) -> Entry:
    """The rate of INT8 products on these cores, for formats that torch lacks."""
    x, w = quantize(floats, "int8"), weights.int8_by_row
    reference = Reference(x.dequantize(), w[0].dequantize()[weights.channels], weights.channels)
    return _integer_product(x, w, reference)


def _integer_product(
    x: QuantizedTensor, copies: list[QuantizedTensor], reference: Reference
) -> Entry:
    """It is timed as it is, with int32 output. Only the check applies the scales."""
    return Entry(
        Contender(lambda w: torch._int_mm(x.data, w.data.t()), copies),
        lambda sums: reference(sums * _scale(x) * _scale(copies[0]).t()),
    )


def _scaled_mm(x: QuantizedTensor, weights: Weights, reference: Reference) -> Entry | str:
    """It takes the weight and its scales transposed, and blockwise scales of x column-major."""
    if x.device.type == "cpu":
        return _TOO_SLOW
    x_scale = _scale(x)
    if not isinstance(x.block, str):
        if x.shape[0] % 4 != 0:
            return "with blockwise scales it needs M to be a multiple of 4"
        x_scale = x_scale.t().contiguous().t()

    return Entry(Contender(partial(_scaled_product, x.data, x_scale), weights.standard), reference)


def _per_tensor(floats: torch.Tensor, weights: Weights) -> Entry | str:
    if floats.device.type == "cpu":
        return _TOO_SLOW
    x, w = quantize(floats, "fp8_e4m3", block="tensor"), weights.per_tensor
    reference = Reference(x.dequantize(), w[0].dequantize()[weights.channels], weights.channels)
    return Entry(Contender(partial(_scaled_product, x.data, _scale(x)), w), reference)


def _scaled_product(x: torch.Tensor, x_scale: torch.Tensor, w: QuantizedTensor) -> torch.Tensor:
    return torch._scaled_mm(x, w.data.t(), x_scale, _scale(w).t(), out_dtype=torch.bfloat16)


def _scale(q: QuantizedTensor) -> torch.Tensor:
    assert q.scale is not None
    return q.scale


TORCH_MATMULS: dict[str, Callable[[QuantizedTensor, Weights, Reference], Entry | str]] = {
    "_int_mm": _int_mm,
    "_scaled_mm": _scaled_mm,
}


def sample_channels(count: int, device: torch.device) -> torch.Tensor:
    return _sample(count, _SAMPLED_CHANNELS, device)


def _sample(size: int, count: int, device: torch.device) -> torch.Tensor:
    """Both ends of an axis, and random places between."""
    return torch.cat([torch.tensor([0, size - 1]), torch.randperm(size)[:count]]).to(device)
