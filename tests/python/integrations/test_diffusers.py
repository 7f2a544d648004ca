"""diffusers takes the same configuration, and saves and offloads quantized models."""

import shutil

import pytest
import torch

import tightbit as tb
from support.child_process import run_python
from support.comparisons import assert_same_bits

accelerate = pytest.importorskip("accelerate")
diffusers = pytest.importorskip("diffusers")
from support import checkpoint_samples as samples  # noqa: E402
from support.architectures import tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*stay in floats")
Pipeline, UNet = diffusers.StableDiffusionPipeline, diffusers.UNet2DConditionModel
PAINT = """
def paint(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    options = {"num_inference_steps": 2, "height": 16, "width": 16, "output_type": "pt"}
    return pipeline("w1 w2", generator=generator, **options).images.cpu()
"""
exec(PAINT, names := {"torch": torch})
paint = names["paint"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    unet = UNet(
        block_out_channels=(32, 64),
        layers_per_block=1,
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=64,
    )
    tokenizer = samples.tiny_tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = "<end>", 8
    encoder = samples.transformers.CLIPTextModel(tiny("clip").config.text_config)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    vae = diffusers.AutoencoderKL(block_out_channels=(32,))
    folder = tmp_path_factory.mktemp("pipeline")
    parts = (vae, encoder, tokenizer, unet, scheduler, None, None, None, False)
    Pipeline(*parts).save_pretrained(folder, max_shard_size="200kB")
    return folder


def quantized_pipeline(source, format="int8", **options):
    mapping = {name: tb.TightbitConfig(format) for name in ("unet", "text_encoder")}
    config = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    return Pipeline.from_pretrained(source, quantization_config=config, **options)


def assert_same_layers(model, expected):
    ours, theirs = samples.layers_of(model), samples.layers_of(expected)
    assert ours
    samples.assert_same_layers(model, expected)
    for name, layer in ours.items():
        assert layer.extra_repr() == theirs[name].extra_repr()
        assert layer.weight.dtype == theirs[name].weight.dtype
        assert layer.weight._packed_layout is not None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("format", "options"),
    [("nvfp4", {}), ("fp8_e4m3", {}), ("int8", {"activations": None, "skip": "ff"})],
)
def test_a_model_is_quantized_as_it_loads_and_saved(source, tmp_path, format, options, dtype):
    where = {"subfolder": "unet", "torch_dtype": dtype}
    expected = tb.quantize_model(UNet.from_pretrained(source, **where), format, **options)
    model = UNet.from_pretrained(
        source, quantization_config=tb.TightbitConfig(format, **options), **where
    )
    assert_same_layers(model, expected)
    for index, (each, how) in enumerate([(model, {"max_shard_size": "5kB"}), (expected, {})]):
        each.save_pretrained(tmp_path / str(index), **how)
        loaded, report = UNet.from_pretrained(
            tmp_path / str(index), torch_dtype=dtype, output_loading_info=True
        )
        assert not any(report.values())
        assert_same_layers(loaded, expected)


def test_a_pipeline_comes_back_in_a_fresh_process(source, tmp_path):
    pipeline = quantized_pipeline(source)
    image = paint(pipeline)
    assert 0 < (image - paint(Pipeline.from_pretrained(source))).abs().max() < 0.1
    pipeline.save_pretrained(tmp_path / "saved")
    code = """
import diffusers
config = diffusers.PipelineQuantizationConfig(quant_mapping={"text_encoder": tb.TightbitConfig()})
os.chdir(os.environ["TO"])
pipeline = diffusers.DiffusionPipeline.from_pretrained("saved", quantization_config=config)
torch.save(paint(pipeline), "image.pt")
"""
    run_python(PAINT + code, TO=str(tmp_path), OMP_NUM_THREADS=str(torch.get_num_threads()))
    assert_same_bits(torch.load(tmp_path / "image.pt"), image)


def test_without_tightbit_the_method_is_refused(source, tmp_path, monkeypatch):
    tb.quantize_model(UNet.from_pretrained(source / "unet"), "int8").save_pretrained(tmp_path)
    assert samples.config_in(tmp_path)["quantization_config"]["version"] == 1
    monkeypatch.delitem(diffusers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "tightbit")
    with pytest.raises(ValueError, match="Unknown quantization type, got tightbit"):
        UNet.from_pretrained(tmp_path)


def test_calibration_is_refused_as_a_model_loads(source):
    config = tb.TightbitConfig("int4", calibration="auto")
    with pytest.raises(ValueError, match="diffusers cannot calibrate a model as it loads it"):
        UNet.from_pretrained(source / "unet", quantization_config=config)


def test_the_original_floats_are_never_overwritten(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "copy")
    for model in (
        UNet.from_pretrained(folder / "unet"),
        UNet.from_pretrained(folder, subfolder="unet"),
    ):
        with pytest.raises(ValueError, match="original floats"):
            tb.quantize_model(model, "int8").save_pretrained(folder / "unet")


def by_group(pipeline, device, **options):
    pipeline.enable_group_offload(torch.device(device), torch.device("cpu"), **options)


OFFLOADS = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": lambda pipeline, device: pipeline.enable_sequential_cpu_offload(device=device),
    "blocks": lambda pipeline, device: by_group(
        pipeline,
        device,
        offload_type="block_level",
        num_blocks_per_group=1,
        exclude_modules=["vae"],
    ),
    "leaves": lambda pipeline, device: by_group(
        pipeline, device, offload_type="leaf_level", use_stream=device == "cuda"
    ),
}


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
@pytest.mark.parametrize("name", OFFLOADS)
def test_offloading(source, device, name, format):
    expected, pipeline = (
        quantized_pipeline(source, format).to(device),
        quantized_pipeline(source, format),
    )
    if (name, device) == ("sequential", "cpu"):
        # The pipeline would ask accelerate for "cpu:0", on which it fails with any float bias.
        accelerate.cpu_offload(pipeline.unet, device)
    else:
        OFFLOADS[name](pipeline, device)
    for _ in range(2):
        assert_same_bits(paint(pipeline), paint(expected))


def test_a_single_file_is_quantized_as_it_loads(source, tmp_path):
    floats = UNet.from_pretrained(source, subfolder="unet")
    samples.save_file(floats.state_dict(), tmp_path / "unet.safetensors")
    model = UNet.from_single_file(
        str(tmp_path / "unet.safetensors"),
        config=str(source / "unet"),
        quantization_config=tb.TightbitConfig("int8"),
    )
    assert_same_layers(model, tb.quantize_model(floats, "int8"))


def test_group_offloading_that_would_lose_the_weights_is_refused(source, tmp_path):
    options = {"onload_device": torch.device("cpu"), "offload_type": "leaf_level"}
    first, second = (UNet.from_pretrained(source, subfolder="unet") for _ in range(2))
    first.enable_group_offload(**options)
    with pytest.raises(ValueError, match="quantize the model first"):
        tb.quantize_model(first, "int8")
    tb.quantize_model(second, "int8")
    with pytest.raises(ValueError, match="cannot offload quantized layers to disk"):
        second.enable_group_offload(**options, offload_to_disk_path=str(tmp_path))
