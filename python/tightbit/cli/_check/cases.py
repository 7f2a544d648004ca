"""What `tightbit check` runs, and what each result is held to.

Conversions must give the bytes of the CPU's portable code. Products are compared with float64.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu
from torch.utils._pytree import tree_leaves, tree_map_only

import tightbit as tb
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments
from tightbit._native.formats import BY_NAME, FLOAT_DTYPES, Block
from tightbit._native.targets import capped

_SHAPES = {"cpu": (136, 512), "cuda": (520, 2304)}
_TOKENS = {"cpu": (1, 3, 29), "cuda": (1, 13, 70, 300)}
_EXPERTS, _SLOTS, _WIDTH = 6, 2, 256

# Limits on the largest error in a row, over the row's root mean square.
_FLOAT32 = 2.0**-9
_HALF = 2.0**-5
"""Operands may be rounded to 16 bits. To lose one of 2,304 columns gives over twice this."""
_ROUNDED_TWICE = 2.0**-4
_EIGHT_BITS = 2.0**-2
"""Where the kernel chooses how to round the activations."""


class Outcome(NamedTuple):
    kernel: str
    error: float
    limit: float
    configuration: str = ""


class Case(NamedTuple):
    name: str
    run: Callable[[], Iterator[Outcome]]


class _Rounding(NamedTuple):
    format: str
    block: Block
    is_fused: bool = False
    """Whether the product is given floats, and quantizes them."""


def cases(device: torch.device) -> Iterator[Case]:
    for format in tb.formats():
        yield Case(f"{format}: conversions", partial(_conversions, device, format))
        for block in _blocks(format):
            name = f"{format}{'' if block is None else f' {block}'}: linear"
            yield Case(name, partial(_products, device, format, block))
        yield Case(f"{format}: experts", partial(_experts, device, format))
        yield Case(f"{format}: fused_linear", partial(_fused_linear, device, format))
    yield Case("norms and rotary embedding", partial(_row_ops, device))


def _blocks(format: str) -> tuple[Block | None, ...]:
    return (None, (128, 128), (1, 32)) if format in ("fp8_e4m3", "int8") else (None,)


def _random(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu")


def _weight(format: str, block: Block | None, *shape: int) -> tuple[tb.QuantizedTensor, Tensor]:
    """On the CPU, and its values in float64."""
    w = tb.quantize(_random(*shape) / shape[-1] ** 0.5, format, block=block)
    return w, _values(w)


def _values(x: Tensor | tb.QuantizedTensor) -> Tensor:
    with capped("cpu", "portable"):
        return (x if isinstance(x, Tensor) else x.dequantize()).double()


def _error(out: Tensor, expected: Tensor) -> float:
    expected = expected.to(out.device)
    scale = expected.square().mean(-1, keepdim=True).sqrt()
    return float(((out - expected).abs() / scale).nan_to_num(torch.inf, torch.inf).max())


def _same_bytes(name: str, op: Callable[..., Any], device: torch.device, *inputs: Any) -> Outcome:
    """Its error is the share of bytes that differ. Transposed inputs take the scalar kernels."""

    def flat(result: Any) -> Tensor:
        parts = (each for each in tree_leaves(result) if isinstance(each, Tensor))
        return torch.cat([each.cpu().contiguous().flatten().view(torch.uint8) for each in parts])

    with capped("cpu", "portable"):
        strided = tree_map_only(Tensor, lambda x: x.t().contiguous().t(), inputs)
        expected = flat(op(*strided))
    actual = flat(op(*(each.to(device) for each in inputs)))
    return Outcome(name, float((actual != expected).double().mean()), 0.0)


def _conversions(device: torch.device, format: str) -> Iterator[Outcome]:
    rules: list[dict[str, Any]] = [{}, {"scale_rule": "mse"}]
    if BY_NAME[format].zero_point_dtype is not None:
        rules.append({"symmetric": False})
    if not BY_NAME[format].has_fixed_block:
        rules += [{"block": "tensor"}, {"block": (128, 128)}]
    for dtype, options in itertools.product(FLOAT_DTYPES, rules):
        x, quantize = _random(9, 1280).to(dtype), partial(tb.quantize, format=format, **options)
        yield _same_bytes("quantize", quantize, device, x)
        decode = partial(tb.QuantizedTensor.dequantize, dtype=dtype)
        yield _same_bytes("dequantize", decode, device, tb.quantize(x, format, **options))


def _products(device: torch.device, format: str, block: Block | None) -> Iterator[Outcome]:
    n, k = _SHAPES[device.type]
    w, values = _weight(format, block, n, k)
    w, bias = w.to(device), _random(n)
    roundings = [_Rounding("int8", (1, 32)), _Rounding("fp8_e4m3", "row")]
    if format in ("int8", "fp8_e4m3"):
        own: Block = "row" if block is None else (1, 128)
        roundings += [_Rounding(format, own), _Rounding(format, own, is_fused=True)]

    def every_choice(x: Any, weight: Any, limit: float, **options: Any) -> Iterator[Outcome]:
        seen = options.pop("seen", x)
        expected = (_values(seen) @ values.T + bias).to(device)
        given = (x.to(device), weight, bias.to(device))
        arguments = op_arguments(*given, out_dtype=torch.float32, **options)
        for index, choice in enumerate(explain.choices(arguments)):
            if index == 0 or not choice.generic or len(expected) == 1:
                error = _error(explain.run_choice(arguments, index), expected)
                yield Outcome(choice.kernel, error, limit, choice.configuration)

    packed = {each: tb.pack(w, activations=each) for each in (None, "int8", "fp8_e4m3")}
    narrow = _FLOAT32 if device.type == "cpu" else _HALF
    for m in _TOKENS[device.type]:
        floats = _random(m, k)
        halves = floats.bfloat16()
        yield from every_choice(floats, packed[None], _FLOAT32)
        yield from every_choice(floats.half(), packed[None], narrow)
        yield from every_choice(halves, packed[None], narrow)
        yield from every_choice(halves, w, narrow)
        yield from every_choice(halves, packed[None], _EIGHT_BITS, activations="auto")
        for to, x_block, is_fused in roundings:
            codes = tb.quantize(halves, to, block=x_block)
            options = {"activations": to, "activation_block": x_block, "seen": codes}
            x = halves if is_fused else codes
            yield from every_choice(x, packed[to], narrow, **(options if is_fused else {}))


def _experts(device: torch.device, format: str) -> Iterator[Outcome]:
    gate_up, first = _weight(format, None, _EXPERTS, 2 * _WIDTH, _WIDTH)
    down, second = _weight(format, None, _EXPERTS, _WIDTH, _WIDTH)
    stacks = tb.pack(gate_up.to(device)), tb.pack(down.to(device))
    for m in _TOKENS[device.type]:
        x = _random(m, _WIDTH).bfloat16()
        weights, ids = _random(m, _EXPERTS).softmax(-1).topk(_SLOTS)
        gate, up = (x.double() @ first.mT).chunk(2, -1)
        of_each = ((silu(gate) * up) @ second.mT)[ids, torch.arange(m, device="cpu")[:, None]]
        expected = (of_each * weights[..., None]).sum(1)
        operands = (x.to(device), *stacks, ids.to(device), weights.to(device))
        for activations in (None, "auto"):
            out = tb.moe(*operands, activations=activations, out_dtype=torch.float32)
            name = "moe" if activations is None else 'moe, "auto"'
            limit = _ROUNDED_TWICE if activations is None else 2 * _EIGHT_BITS
            yield Outcome(name, _error(out, expected), limit, f"M={m}")


def _normalized(x: Tensor, weight: Tensor) -> Tensor:
    return x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def _fused_linear(device: torch.device, format: str) -> Iterator[Outcome]:
    w, values = _weight(format, None, 2 * _WIDTH, _WIDTH)
    packed, norm = tb.pack(w.to(device)), (1 + _random(_WIDTH) / 4).bfloat16()
    for m in _TOKENS[device.type]:
        x = _random(m, _WIDTH).bfloat16()
        gate, up = (_normalized(x, norm) @ values.T).chunk(2, -1)
        here = x.to(device)
        steps: dict[str, Any] = {"norm_weight": norm.to(device), "activation": "silu"}
        out = tb.fused_linear(here, [packed], residual=here, **steps)
        yield Outcome(
            "fused_linear", _error(out, x + silu(gate) * up), 2 * _ROUNDED_TWICE, f"M={m}"
        )


def _row_ops(device: torch.device) -> Iterator[Outcome]:
    for dtype, format in itertools.product(FLOAT_DTYPES, ("int8", "fp8_e4m3")):
        x, other, norm = (each.to(dtype) for each in (*_random(2, 9, 1280), _random(1280)))
        yield _same_bytes("rms_norm", tb.rms_norm, device, x, norm)
        for op, second in ((tb.rms_norm_quantize, norm), (tb.silu_mul_quantize, other)):
            yield _same_bytes(op.__name__, partial(op, format=format), device, x, second)

    tokens, heads, size = 5, 2, 64
    qkv, angles = (
        _random(1, tokens, 3 * heads * size),
        _random(1, tokens, size // 2).repeat(1, 1, 2),
    )
    keys, values = torch.zeros(2, 1, heads, tokens, size, device=device)
    tables = (each.to(device) for each in (qkv, angles.cos(), angles.sin()))
    out = torch.cat([tb.rotary_embedding(*tables, keys, values), keys, values], 1)  # type: ignore[call-arg]
    expected = qkv.double().view(1, tokens, -1, size).transpose(1, 2).clone()
    turned = expected[:, : 2 * heads]
    low, high = turned.chunk(2, -1)
    turned.copy_(turned * angles.cos() + torch.cat([-high, low], -1) * angles.sin())
    yield Outcome("rotary_embedding", _error(out, expected), _FLOAT32)
