"""Writes a GGUF file through the `gguf` package, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tightbit.checkpoints.conventions.gguf.file import FLOAT_TYPES, GgufArray
from tightbit.checkpoints.conventions.gguf.writer.tensors import Record, Source


def write_file(
    path: Path,
    family: str,
    keys: Mapping[str, Any],
    sources: Sequence[Source],
    advance: Callable[[str], None],
) -> None:
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, family)
    records = [record for source in sources for record in source.records]
    writer.add_type("model")
    writer.add_file_type(_file_type(records))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    types = gguf.GGUFValueType
    for key, value in keys.items():
        if isinstance(value, GgufArray):
            writer.add_key_value(key, value.read(), types.ARRAY, types(value.kind))
        elif type(value) is int and value >= 0:
            writer.add_key_value(key, value, types.UINT32 if value < 2**32 else types.UINT64)
        else:
            writer.add_key_value(key, value, types.get_type(value))
    for name, type_name, shape in records:
        kind = gguf.GGMLQuantizationType[type_name.upper()]
        row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, row_bytes, np.dtype(np.uint8), math.prod(row_bytes), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for source in sources:
            advance(source.key)
            for data in source.encode():
                writer.write_tensor_data(data.detach().contiguous().view(torch.uint8).numpy())
    finally:
        writer.close()


def _file_type(records: Sequence[Record]) -> int:
    """A label for people and catalogues: llama.cpp's recipe with the type of most weights."""
    from gguf import LlamaFileType

    counts: Counter[str] = Counter()
    for record in records:
        counts[record.type] += math.prod(record.shape)
    quantized = [name for name, _ in counts.most_common() if name not in FLOAT_TYPES]
    main = (quantized or [counts.most_common(1)[0][0]])[0].upper()
    endings = ("", "_MOE", "_M" if len(quantized) > 1 else "_S")
    recipes = (getattr(LlamaFileType, f"MOSTLY_{main}{end}", None) for end in endings)
    return int(next(filter(None, recipes), LlamaFileType.ALL_F32))
