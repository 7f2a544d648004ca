"""Other libraries' GPU kernels as baselines, if they are installed. They multiply our own bytes."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tightbit import QuantizedTensor
from tightbit._core.stacks import INT4_ZERO, matrices_of
from tightbit._native.targets import features_of
from tightbit._tuning.timing import Contender, rotation
from tightbit.checkpoints.conventions.compressed_tensors_writer import (
    scheme_of,
    settings_of,
    tensors_of,
)
from tightbit.checkpoints.conventions.parts import nibbles
from tightbit.cli._bench.plan import Operand, Pair
from tightbit.cli._terminal import first_line

Multiplier = Callable[[Any], Contender]
"""Holds copies of a weight in a rival's layout. It takes the activations, as `linear` does."""
GroupedMultiplier = Callable[[Tensor, Tensor], Tensor]
"""It takes float rows, and where each expert's start and the last one's end."""

DEVICE_TYPE = "cuda"

_FOUR_BITS = ("int4", "nvfp4", "mxfp4")
_FP8 = "fp8_e4m3"
_TMA_FLOATS = 4
"""A row that TMA reads starts at a multiple of 16 bytes."""


class Rival(NamedTuple):
    name: str
    module: str
    package: str
    takes: Callable[[Pair], bool]
    load: Callable[[ModuleType, QuantizedTensor, Pair], Multiplier]


class Entrant:
    """A rival with one weight. Whatever goes wrong in it becomes the reason for its absence."""

    def __init__(self, rival: Rival, w: QuantizedTensor, pair: Pair) -> None:
        self.name = rival.name
        self._multiplier: Multiplier | str
        library = _import(rival.module, rival.package)
        try:
            self._multiplier = library if isinstance(library, str) else rival.load(library, w, pair)
        except Exception as error:
            self._multiplier = _reason("it could not take the weight", error)

    def contender(self, x: Tensor | QuantizedTensor) -> Contender | str:
        """It is run once here, which is when rivals compile and tune."""
        if isinstance(self._multiplier, str):
            return self._multiplier
        try:
            contender = self._multiplier(x)
            contender.run()
        except Exception as error:
            return _reason("it failed", error)
        return contender


def entrants(w: QuantizedTensor, pair: Pair) -> list[Entrant]:
    if w.device.type != DEVICE_TYPE:
        return []
    return [Entrant(rival, w, pair) for rival in RIVALS if rival.takes(pair)]


@functools.cache
def _import(module: str, package: str) -> ModuleType | str:
    try:
        return importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return f"it is not installed: pip install {package}"
        return _reason("it could not be imported", error)


def _reason(what: str, error: Exception) -> str:
    """Compilers wrap their errors, and the innermost says most."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return f"{what}: {first_line(error)}"


def _limit_humming_to_mma_sync() -> None:
    """For a Hopper that is made to take our sm_80 kernels: Humming then takes its own."""
    tune: Any = importlib.import_module("humming.tune")
    tune.heuristics_map[90] = tune.Sm80Heuristics
    tune.get_default_mma_type = lambda _: tune.MmaType.MMA


def _humming_layer(w: QuantizedTensor, pair: Pair) -> Any:
    """It reads compressed-tensors: one matrix, or a stack of experts."""
    if "wgmma" not in features_of(w.device) and torch.cuda.get_device_capability(w.device)[0] == 9:
        _limit_humming_to_mma_sync()
    *experts, n, k = w.shape
    matrices = matrices_of(w) if experts else [w]
    scheme = scheme_of(w.format, w.block, k, w.zero_point is None, None)
    (group,) = settings_of({"w": scheme}, [])["config_groups"].values()
    layer = importlib.import_module("humming.layer").HummingLayer(
        n,
        k,
        weight_config={"quant_method": "compressed-tensors", "format": scheme.layout}
        | group["weights"],
        input_config=None if pair.x is None else {"dtype": "float8e4m3"},
        num_experts=len(matrices) if experts else None,
        torch_dtype=torch.bfloat16,
    )
    each = [tensors_of("w", matrix, scheme) for matrix in matrices]
    stacked = {name: torch.stack([one[name] for one in each]) for name in each[0]}
    layer.to(w.device).load_from_tensors(stacked if experts else each[0], "w")
    layer.transform()
    return layer


def humming_grouped(w: QuantizedTensor, pair: Pair) -> GroupedMultiplier | str | None:
    """Its product of rows that are sorted by expert, or why not. None if it takes no such pair."""
    rival = RIVALS[0]
    if w.device.type != DEVICE_TYPE or not rival.takes(pair):
        return None
    if isinstance(library := _import(rival.module, rival.package), str):
        return library
    try:
        layer = _humming_layer(w, pair)
    except Exception as error:
        return _reason("it could not take the weight", error)
    tune, layout = importlib.import_module("humming.tune"), {"gemm_type": "grouped_contiguous"}

    def multiply(rows: Tensor, starts: Tensor) -> Tensor:
        choice = tune.get_heuristics_config(layer.humming_config, shape_m=len(rows), **layout)
        out: Tensor = layer(rows, expert_layout=starts, compute_config=layout, tuning_config=choice)
        return out

    return multiply


def _humming(_: ModuleType, w: QuantizedTensor, pair: Pair) -> Multiplier:
    """Its heuristics choose the kernel for each M."""
    forward, tune = (importlib.import_module(f"humming.{name}") for name in ("forward", "tune"))
    layer = _humming_layer(w, pair)
    config = layer.humming_config
    copies = rotation({name: tensor.data for name, tensor in layer.named_parameters()}, w.device)

    def multiplier(x: Tensor | QuantizedTensor) -> Contender:
        codes, scale = (x, None) if isinstance(x, Tensor) else (x.data, x.scale)
        # Left to itself it makes the same choice, but first compiles those of every other M.
        choice = tune.get_heuristics_config(config, shape_m=len(codes))
        call = functools.partial(
            forward.humming_forward,
            config,
            codes,
            input_scale=scale,
            locks=layer.locks,
            tuning_config=choice,
        )
        return Contender(lambda tensors: call(**tensors), copies)

    return multiplier


def _gemlite(gemlite: ModuleType, w: QuantizedTensor, _: Pair) -> Multiplier:
    """With the configurations that it ships for this GPU, and its default autotuning otherwise."""
    assert w.scale is not None
    helper, settings = gemlite.helper, {"device": w.device, "dtype": torch.bfloat16}
    if w.format == "nvfp4":
        assert w.global_scale is not None
        layer = helper.A16W4_NVFP(**settings).from_packed_weights(
            w.data, scales=w.scale, meta_scale=1 / w.global_scale
        )
    elif w.format == "mxfp4":
        scales = w.scale.view(torch.float8_e8m0fnu)
        layer = helper.A16W4_MXFP(**settings).from_packed_weights(w.data, scales)
    else:
        zeros = torch.full_like(w.scale, INT4_ZERO) if w.zero_point is None else w.zero_point
        group = w.shape[1] // w.scale.shape[1]
        layer = helper.A16Wn(**settings).from_weights(nibbles(w.data), w.scale, zeros, 4, group)
    copies = rotation([tensor.data for tensor in layer.get_tensor_args()], w.device)
    numbers = layer.get_meta_args()
    return lambda x: Contender(
        lambda tensors: gemlite.forward_functional(x, None, tensors, numbers), copies
    )


def _deep_gemm(deep_gemm: ModuleType, w: QuantizedTensor, _: Pair) -> Multiplier:
    """Compiled for N and K, with dependent launches, and the scales of x transposed beforehand."""
    deep_gemm.set_pdl(True)
    copies = rotation((w.data, w.scale), w.device)

    def multiplier(x: QuantizedTensor) -> Contender:
        assert x.scale is not None
        tokens = x.shape[0]
        by_column = pad(x.scale.T, (0, -tokens % _TMA_FLOATS)).contiguous()
        a = (x.data, by_column.T[:tokens])

        def multiply(b: tuple[Tensor, Tensor]) -> Tensor:
            out = torch.empty(tokens, w.shape[0], dtype=torch.bfloat16, device=w.device)
            deep_gemm.fp8_gemm_nt(a, b, out, compiled_dims="nk")
            return out

        return Contender(multiply, copies)

    return multiplier


RIVALS = (
    Rival(
        "Humming",
        "humming",
        "humming-kernels",
        lambda pair: pair.w.format in _FOUR_BITS and pair.x in (None, Operand(_FP8, "row")),
        _humming,
    ),
    Rival(
        "GemLite",
        "gemlite",
        "gemlite",
        lambda pair: pair.w.format in _FOUR_BITS and pair.x is None,
        _gemlite,
    ),
    Rival(
        "DeepGEMM",
        "deep_gemm",
        "sgl-deep-gemm",
        lambda pair: (pair.w, pair.x) == (Operand(_FP8, (128, 128)), Operand(_FP8, (1, 128))),
        _deep_gemm,
    ),
)
