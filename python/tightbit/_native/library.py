"""Loads the native library and declares its ops. They are private: their schemas may change.

Each takes its tensors, and a descriptor of all else: see descriptor.py.
"""

from pathlib import Path
from typing import Any

import torch

_OLDEST_TORCH = (2, 10)
LIBRARY_PATH = Path(__file__).parents[1] / "libtightbit_torch.so"

_TABLES = "Tensor? scale, Tensor? zero_point, Tensor? global_scale"
_PRODUCT = (
    "Tensor x, Tensor w, str descriptor, Tensor? bias=None, "
    "Tensor? x_scale=None, Tensor? x_zero_point=None, Tensor? x_global_scale=None, "
    "Tensor? w_scale=None, Tensor? w_zero_point=None, Tensor? w_global_scale=None"
)
LINEAR_SCHEMA = f"({_PRODUCT}, Tensor? w_sums=None) -> Tensor"
_OPS = (
    "cast(Tensor x, str format) -> Tensor",
    "quantize(Tensor x, str descriptor, bool symmetric, int rule, Tensor? global_scale=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "quantize_into(Tensor(a!) data, Tensor(b!) scale, Tensor x, str descriptor, int rule=0, "
    "float amax_floor=0.0, Tensor? amax_ceiling=None, Tensor? global_scale=None, "
    "bool swizzled=False) -> ()",
    "quantize_static(Tensor x, Tensor scale, Tensor? zero_point, str descriptor) -> Tensor",
    "quantize_static_into(Tensor(a!) data, Tensor x, Tensor scale, Tensor? zero_point, "
    "str descriptor) -> ()",
    "fused_quantize(Tensor x, Tensor? other, Tensor? weight, float epsilon, str descriptor, "
    "bool symmetric, int rule, Tensor? given_scale, Tensor? given_zero_point) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    "fused_quantize_into(Tensor(a!) data, Tensor(b!)? new_scale, Tensor(c!)? residual, Tensor x, "
    "Tensor? up, Tensor? weight, float epsilon, str descriptor, Tensor? given_scale, "
    "Tensor? amax_ceiling, bool rounds_sum, bool rounds_product) -> ()",
    f"dequantize(Tensor data, {_TABLES}, str descriptor, ScalarType dtype) -> Tensor",
    f"dequantize_into(Tensor(a!) out, Tensor data, {_TABLES}, str descriptor) -> ()",
    "unpack_into(Tensor(a!) data, Tensor(b!)? scale, Tensor(c!)? zero_point, "
    "Tensor(d!)? global_scale, Tensor buffer, str descriptor) -> ()",
    f"linear{LINEAR_SCHEMA}",
    "grouped_linear(Tensor x, Tensor w, str descriptor, Tensor offsets, Tensor? bias) -> Tensor",
    "topk_softmax(Tensor logits, int k, bool renormalize, bool in_float32) -> (Tensor, Tensor)",
    "moe(Tensor x, Tensor gate_up, str gate_up_descriptor, Tensor down, str down_descriptor, "
    "Tensor ids, Tensor weights, str descriptor, Tensor? gate_up_bias, Tensor? down_bias, "
    "Tensor? expert_map) -> Tensor",
    "rms_norm(Tensor x, Tensor weight, str descriptor) -> Tensor",
    "fused_linear(Tensor x, Tensor[] operands, str descriptor, Tensor? norm_weight, "
    "Tensor? output_norm_weight, Tensor? residual) -> Tensor",
    "rotary_embedding(Tensor qkv, Tensor cos, Tensor sin, Tensor(a!) keys, Tensor(b!) values, "
    "str descriptor, Tensor? query_norm_weight, Tensor? key_norm_weight, Tensor? first_row) "
    "-> Tensor",
    "merge_attention(Tensor parts, Tensor log_sums, Tensor? sinks) -> Tensor",
    "read_floor(Tensor bytes) -> Tensor",
)
# Questions and orders to the library, which never appear in a compiler's graph.
_QUERIES = (
    "_version() -> str",
    "_formats() -> str",
    "_devices() -> str",
    "_targets(bool cuda) -> str",
    "_cap_target(bool cuda, str name) -> ()",
    "_last_argument_error() -> str",
    "_set_tuning(str device, str product, int bucket, str kernel, str configuration) -> ()",
    "_clear_tuning() -> ()",
    "_tuning_changes() -> int",
    "_is_batch_invariant() -> bool",
    "_set_process_invariance(bool enabled) -> ()",
    "_exchange_thread_invariance(bool? enabled) -> bool?",
    "_decode_layers(Tensor x, Tensor[] operands, str descriptors, Tensor[] others) -> Tensor",
    "_create_stream(Tensor any) -> int",
    "_begin_capture(Tensor any) -> ()",
    "_end_capture(Tensor any) -> int",
    "_launch_graph(Tensor any, int graph) -> ()",
    "_destroy_graph(int graph) -> ()",
    f"_packed_bytes(Tensor data, {_TABLES}, str descriptor) -> int",
    f"_pack(Tensor(a!) buffer, Tensor data, {_TABLES}, str descriptor) -> str",
    "_encode_panel(Tensor(a!) values, Tensor columns, Tensor importance, Tensor? feedback, "
    "int group, Tensor(b!) data, Tensor(c!)? scale, Tensor(d!)? zero_point, Tensor? global_scale, "
    "str descriptor) -> ()",
    f"_explain(str target, {_PRODUCT}) -> str",
)


def _load_native_library() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise ImportError(
            f"tightbit needs torch 2.10 or later, found {torch.__version__}: "
            "run `pip install --upgrade torch`"
        )
    if not LIBRARY_PATH.exists():
        raise ImportError(
            f"tightbit is not built ({LIBRARY_PATH} is missing): "
            "run `make build` in its checkout, or install it with pip"
        )
    try:
        torch.ops.load_library(str(LIBRARY_PATH))
    except OSError as error:
        raise ImportError(
            f"tightbit's library does not load under torch {torch.__version__} "
            f"({error.__cause__ or error}): install a release of torch from 2.10 on, "
            "or build tightbit from source on this machine"
        ) from error


# Before the namespace is claimed, so that a second import fails with the same message as the first.
_load_native_library()
library = torch.library.Library("tightbit", "DEF")
ops = torch.ops.tightbit


def define(schema: str) -> None:
    """Declare an op that takes any strides. Autograd sees its outputs as constants."""
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # Older releases of torch return the name without its overload.
    library.impl(schema.partition("(")[0], torch.library.fallthrough_kernel, "Autograd")


def unwrapped(op: Any) -> Any:
    """The dispatcher's own function, without the Python wrapper that only Dynamo needs."""
    return getattr(op, "_op", op)


def typed(error: Exception) -> Exception:
    """What the library threw: a ValueError for a bad argument, which torch makes a RuntimeError."""
    return ValueError(str(error)) if str(error) == ops._last_argument_error() else error


for _schema in _OPS:
    define(_schema)
for _schema in _QUERIES:
    library.define(_schema)
