"""Any model goes in, and comes back right: a sweep over transformers' architectures."""

import itertools

import pytest

import tightbit as tb
from support.architectures import class_of, inputs_of, tiny, transformers
from support.round_trip import assert_same_model, round_trip

pytestmark = pytest.mark.filterwarnings("ignore:tightbit")

ARCHITECTURES = {
    "CAUSAL_LM": """
        apertus arcee biogpt bloom codegen cohere cohere2 ctrl diffllama ernie4_5 exaone4 falcon
        falcon_h1 falcon_mamba gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo gpt_neox gptj
        granite helium jamba lfm2 llama mamba mamba2 minicpm3 mistral mpt olmo olmo2 openai-gpt opt
        persimmon phi phi3 qwen2 qwen3 qwen3_5_text rwkv smollm3 stablelm starcoder2 xglm xlnet
    """,
    "MASKED_LM": """
        albert bert big_bird convbert deberta deberta-v2 distilbert esm electra fnet funnel
        jina_embeddings_v3 longformer mobilebert modernbert mpnet nomic_bert roberta roformer xlm
    """,
    "SEQ_TO_SEQ_CAUSAL_LM": """
        bart blenderbot fsmt led longt5 m2m_100 marian mbart mt5 nllb-moe pegasus prophetnet
        switch_transformers t5 t5gemma umt5
    """,
    "SEQUENCE_CLASSIFICATION": "canine ernie qwen2 xlm-roberta",
    "TOKEN_CLASSIFICATION": "layoutlm megatron-bert",
    "QUESTION_ANSWERING": "rembert splinter",
    "SPEECH_SEQ_2_SEQ": "whisper",
    "CTC": "data2vec-audio hubert sew unispeech wav2vec2 wavlm",
    "AUDIO_CLASSIFICATION": "unispeech-sat",
    "TEXT_TO_WAVEFORM": "vits",
    "IMAGE_CLASSIFICATION": "beit convnext cvt deit dinov2 ijepa mobilevit pvt segformer swin vit",
    "OBJECT_DETECTION": "detr yolos",
    "DEPTH_ESTIMATION": "glpn",
    "ZERO_SHOT_IMAGE_CLASSIFICATION": "altclip chinese_clip clip siglip",
    "IMAGE_TEXT_TO_TEXT": """
        aya_vision blip blip-2 gemma3 git idefics3 internvl llava llava_next mistral3 mllama
        paligemma qwen3_5 qwen3_vl
    """,
}
"""By task."""
MIXTURES = [
    ("mixtral", "nvfp4", {}, "compressed-tensors"),
    ("qwen3_moe", "int4", {"block": (1, 32)}, "compressed-tensors"),
    ("qwen2_moe", "q4_k", {}, "tightbit"),
    ("qwen3_next", "fp8_e4m3", {"block": (32, 32)}, "compressed-tensors"),
    ("qwen3_5_moe_text", "int8", {}, "compressed-tensors"),
    ("qwen3_vl_moe", "int8", {}, "tightbit"),
    ("gpt_oss", "mxfp4", {}, "tightbit"),
    ("deepseek_v3", "fp8_e4m3", {"block": "tensor"}, "compressed-tensors"),
    ("deepseek_v4", "mxfp4", {}, "compressed-tensors"),
    ("glm4_moe", "fp8_e4m3", {"block": (48, 32)}, "tightbit"),
    ("llama4_text", "nvfp4", {}, "compressed-tensors"),
    ("granitemoe", "int8", {}, "tightbit"),
    ("olmoe", "mxfp4", {}, "compressed-tensors"),
    ("nemotron_h", "int8", {}, "compressed-tensors"),
]
"""Each with a recipe, and the container that it is saved in."""

RECIPES = [
    ("int8", {}),
    ("nvfp4", {}),
    ("int4", {"block": (1, 32)}),
    ("fp8_e4m3", {"include_head": True}),
    ("q8_0", {"include_embeddings": True}),
]
PAIRS = [(task, kind) for task, kinds in ARCHITECTURES.items() for kind in kinds.split()]


@pytest.mark.parametrize(
    ("task", "kind", "recipe"),
    [
        pytest.param(*pair, recipe, id=f"{pair[1]}-{recipe[0]}")
        for pair, recipe in zip(PAIRS, itertools.cycle(RECIPES))
    ],
)
def test_every_way_in_and_out(tmp_path, task, kind, recipe):
    round_trip(tiny(kind, task), tmp_path, recipe[0], **recipe[1])


@pytest.mark.parametrize(("kind", "format", "options", "container"), MIXTURES, ids=str)
def test_mixtures(tmp_path, kind, format, options, container):
    report, _ = round_trip(tiny(kind), tmp_path, format, **options)
    assert report["container"] == container
    assert any(".experts.down_proj" in name for name in report["errors"])
    assert any(kept["reason"].startswith("routers") for kept in report["floats"])


@pytest.mark.parametrize("kind", ["gpt_oss", "granitemoe", "mixtral"])
def test_mixtures_whose_experts_are_skipped(tmp_path, kind):
    report, _ = round_trip(tiny(kind), tmp_path, "int8", skip=["experts"])
    assert any(kept["reason"].startswith("routers") for kept in report["floats"])


@pytest.mark.parametrize(
    "kind",
    ["llama", "bert", "whisper", "vit", "llava", "gpt_neox", "clip", "qwen3_moe", "llama4_text"],
)
def test_transformers_alone_reads_the_standard_container(tmp_path, kind):
    pytest.importorskip("compressed_tensors")
    report, loads = round_trip(tiny(kind), tmp_path, "int8")
    assert loads and report["container"] == "compressed-tensors"


@pytest.mark.parametrize("kind", ["nomic_bert", "jina_embeddings_v3"])
@pytest.mark.parametrize(
    ("format", "options"),
    [("nvfp4", {}), ("fp8_e4m3", {"block": (48, 32)}), ("int8", {"block": "tensor"})],
)
def test_layers_that_are_stored_as_one_matrix(tmp_path, kind, format, options):
    round_trip(tiny(kind), tmp_path, format, **options)


def test_part_of_such_a_matrix_may_stay_in_floats(tmp_path):
    model = tb.quantize_model(tiny("nomic_bert"), "int8", skip="k_proj")
    tb.save(model, tmp_path)
    assert_same_model(model, tb.load(tmp_path), inputs_of(model), "saved")


def test_a_model_with_no_linear_layer_is_refused():
    with pytest.raises(ValueError, match="no layer left to quantize"):
        tb.quantize_model(class_of("resnet", "BACKBONE")(transformers.ResNetConfig()), "int8")
