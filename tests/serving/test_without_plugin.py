"""vLLM's own methods take what `save` writes, or else `save` has said that they will not."""

import itertools
import warnings
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as theirs
from vllm.platforms import PlatformEnum

import tightbit as tb
from engines import EXACT, answers, assert_same_answers, engine
from support import checkpoint_samples as samples
from tiny_checkpoints import dense, saved

BLOCKS = ["tensor", "row", (1, 64), (128, 128), (32, 128)]
INPUTS = [
    {"activations": None},
    {},
    {"activation_block": (1, 32)},
    {"activation_block": "tensor"},
    {"activation_block": "tensor", "activation_scale": 0.5},
]


class DecodingKernel(MPLinearKernel):
    """For packed integers, whose kernels in vLLM are all compiled. It leaves inputs as they are."""

    @classmethod
    def get_min_capability(cls):
        return 0

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        words, scale, zeros = (t if t is None else t.data for t in self._get_weight_params(layer))
        bits, shape = self.config.weight_type.size_bits, self.config.partition_weight_shape[::-1]
        codes = unpack_from_int32(words, bits, torch.Size(shape)).float().view(*scale.shape, -1)
        if self.config.zero_points:
            codes -= unpack_from_int32(zeros, bits, scale.shape, packed_dim=0)[..., None]
        self.values = (codes * scale[..., None]).view(shape)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, self.values, bias)


register_linear_kernel(DecodingKernel, PlatformEnum.CPU)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int8", {"block": (128, 128)}),
        ("int8", {"block": "tensor"}),
        ("int8", {"activations": "int8", "symmetric": False}),
        ("int8", {"activations": "int8", "block": (1, 64)}),
        ("int4", {"block": "tensor", "symmetric": False}),
    ],
    ids=str,
)
def test_equal_forms_give_the_same_logits(tmp_path, monkeypatch, format, options):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "CPUWNA16LinearKernel,Dynamic4bitLinearKernel")
    saved(tmp_path, dense(intermediate_size=256), format, **options)
    with engine(tmp_path, quantization=None) as llm:
        assert llm.llm_engine.model_config.quantization == "compressed-tensors"
        assert_same_answers(answers(llm), tb.load(tmp_path, **EXACT))


def schemes():
    for format in ("nvfp4", "mxfp4", "mxfp8"):
        yield format, {"activations": None}
        yield (
            format,
            {"activations": format} | ({"activation_scale": 0.5} if "nv" in format else {}),
        )
    kinds = [("fp8_e4m3", True), *itertools.product(("int8", "int4"), (True, False))]
    for (format, symmetric), block, inputs in itertools.product(kinds, BLOCKS, INPUTS):
        if format != "int4" or inputs is INPUTS[0]:
            yield format, {"activations": format, "block": block, "symmetric": symmetric} | inputs


def has_scheme(settings):
    """As on a GPU, where FP8 weights may meet FP8 inputs."""
    config = theirs.CompressedTensorsConfig.from_config(settings)
    config._check_scheme_supported = lambda *arguments, **options: True
    (group,) = config.target_scheme_map.values()
    try:
        scheme = config._get_scheme_from_parts(
            group["weights"], group["input_activations"], format=group["format"]
        )
    except (NotImplementedError, AssertionError, AttributeError):
        return False
    # Its kernels take a block's height for its width.
    return len(set(getattr(scheme, "weight_block_size", None) or ())) <= 1


def test_save_warns_exactly_where_vllm_has_no_scheme(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    for name in (
        "CompressedTensorsW4A4Fp4",
        "CompressedTensorsW4A4Mxfp4",
        "CompressedTensorsW8A8Mxfp8",
    ):
        # Their constructors look for a kernel.
        monkeypatch.setattr(getattr(theirs, name), "__init__", lambda self, **options: None)
    model, config, wrong, lacking = dense(num_hidden_layers=1), VllmConfig(), [], 0
    config.model_config = SimpleNamespace(dtype=torch.bfloat16)
    floats = model.get_submodule(samples.FIRST)
    for index, (format, options) in enumerate(schemes()):
        model.set_submodule(samples.FIRST, tb.nn.Linear.from_float(floats, format, **options))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tb.save(model, tmp_path / str(index))
        has_warned = any("vLLM has no scheme" in str(each.message) for each in caught)
        lacking += has_warned
        with set_current_vllm_config(config):
            settings = samples.config_in(tmp_path / str(index))["quantization_config"]
            if has_scheme(settings) == has_warned:
                wrong.append((format, options))
    print(f"vLLM lacks {lacking} of {index + 1} schemes")
    assert wrong == []
