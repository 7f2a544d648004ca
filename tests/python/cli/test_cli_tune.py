"""`tightbit tune`, on a folder that holds only a configuration, and on checkpoints."""

import pytest
import torch

import tightbit as tb
from support.cli_runner import refusal, run, run_json
from tightbit._tuning import search

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("tuning_file", "short_timings")

CONFIG = transformers.LlamaConfig(
    vocab_size=300,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    dtype="bfloat16",
)
INT8 = ("--format", "int8", "--device", "cpu")


@pytest.fixture
def llama(tmp_path):
    CONFIG.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def _second_choices_win(monkeypatch):
    monkeypatch.setattr(search._Trial, "final", lambda *_: (1, 3e-6, 2e-6))


@pytest.mark.usefixtures("_second_choices_win")
@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--format int8", {"format": "int8"}),
        ("--format fp8_e4m3 --block 128x128", {"format": "fp8_e4m3", "block": (128, 128)}),
        (
            "--format int8 --zero-points --activations none --include-head",
            {"format": "int8", "symmetric": False, "activations": None, "include_head": True},
        ),
    ],
)
def test_it_tunes_the_calls_that_the_model_makes(llama, device, arguments, options):
    run_json("tune", llama, *arguments.split(), "--m", 2, "--dtype", "bfloat16", "--device", device)
    model = transformers.AutoModelForCausalLM.from_config(CONFIG).to(device, torch.bfloat16)
    layers = [m for m in tb.quantize_model(model, **options).modules() if type(m) is tb.nn.Linear]
    assert len(layers) == 14 + options.get("include_head", False)
    for layer in layers:
        x = torch.ones(2, layer.in_features, dtype=torch.bfloat16, device=device)
        rounding = {"activations": layer.activations, "activation_block": layer.activation_block}
        assert tb.explain(x, layer.weight, **rounding).measured


@pytest.mark.usefixtures("_second_choices_win")
def test_a_checkpoint_is_tuned_as_it_loads(tmp_path, device):
    model = tb.quantize_model(transformers.LlamaForCausalLM(CONFIG), "nvfp4", skip="mlp")
    tb.save(tb.quantize_model(model, "int8"), tmp_path / "mixed")
    options = ("--m", 2, "--dtype", "bfloat16", "--device", device)
    cases = run_json("tune", tmp_path / "mixed", *options)["cases"]
    assert {case["format"] for case in cases} == {"nvfp4", "int8"}
    assert sum(case["layers"] for case in cases) == 14 > len(cases)
    for layer in tb.load(tmp_path / "mixed", device=device).modules():
        if isinstance(layer, tb.nn.Linear):
            x = torch.ones(2, layer.in_features, dtype=torch.bfloat16, device=device)
            name, block = layer.activations, layer.activation_block
            assert tb.explain(x, layer.weight, activations=name, activation_block=block).measured


def test_json_has_each_shape_once_for_each_bucket(llama, tuning_file):
    result = run_json("tune", llama, *INT8, "--m", "4,1,3", "--threads", 1)
    shapes = {(256, 256): 4, (128, 256): 4, (512, 256): 4, (256, 512): 2}
    assert [(c["n"], c["k"], c["layers"], c["m"]) for c in result["cases"]] == [
        (*shape, count, m) for shape, count in shapes.items() for m in (1, 4)
    ]
    assert [total["m"] for total in result["totals"]] == [1, 4]
    assert all(item["gain"] >= 1 for item in result["cases"] + result["totals"])
    assert result["file"] == str(tuning_file) and result["machine"]["threads"] == 1


def test_layers_that_fall_back_are_tuned_in_their_own_format(tmp_path):
    type(CONFIG)(**CONFIG.to_dict() | {"intermediate_size": 96}).save_pretrained(tmp_path)
    cases = run_json("tune", tmp_path, "--format", "q4_k", "--device", "cpu", "--m", 1)["cases"]
    assert {(case["k"], case["format"]) for case in cases} == {(256, "q4_k"), (96, "q5_0")}


@pytest.mark.usefixtures("_second_choices_win")
def test_the_table_shows_the_gains(llama, monkeypatch):
    monkeypatch.setenv("TIGHTBIT_TUNING", "off")
    status, out, err = run("tune", llama, *INT8, "--m", 1)
    assert (status, err) == (0, "")
    (total,) = (line.split() for line in out.splitlines() if "all layers" in line)
    assert total[2:] == ["1", "42.0", "28.0", "1.50x"]
    assert "in 4 of 4 cases" in out and "nothing was saved" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "--format"),
        ("--zero-points", "need --format"),
        ("--format int9", "got 'int9'"),
        ("--format int8 --m 0", "--m takes positive"),
        ("--format int8 --block wide", "--block takes"),
        ("--format int8 --dtype int8", "--dtype takes"),
        ("--format fp8_e4m3 --zero-points", "needs int8 or int4"),
    ],
)
def test_bad_options(llama, arguments, words):
    assert words in refusal("tune", llama, *arguments.split())


def test_it_stops_at_once_if_nothing_could_be_saved(llama, tuning_file):
    tuning_file.parent.mkdir()
    tuning_file.write_text("notes")
    assert "cannot use the tuning file" in refusal("tune", llama, *INT8)
    assert tuning_file.read_text() == "notes"
