"""The manual's examples run, and it names the whole public API and every option of the commands."""

import inspect
import re
import shlex
import shutil
import sys
from importlib.util import find_spec

import pytest
import torch
import typer

import tightbit as tb
from support import ROOT, checkpoint_samples, gguf_samples, tiny_tokenizers
from support.child_process import free_port, run_program
from support.cli_runner import run, shrink_whole_models
from tightbit._models.calibration import batches
from tightbit.cli._app import _app
from tightbit.cli._bench import model_shapes, plan
from tightbit.cli._compare import measure
from tightbit.cli._tune import command as tune_command

PAGES = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
COMMANDS = typer.main.get_command(_app).commands


def examples(page):
    """Each block of Python, and each line of shell that calls `tightbit`, in order.

    Lines that build and install are left to the tests of the packages.
    """
    for language, text in re.findall(
        r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE
    ):
        if language == "python":
            yield language, text
        elif language in ("sh", "bash"):
            lines = text.replace("\\\n", " ").splitlines()
            yield from (("sh", line) for line in lines if re.match(r"(\w+=\S+ )*tightbit ", line))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All that the examples name. A folder wins over the hub, so each model is a tiny local one."""
    folder = tmp_path_factory.mktemp("manual")
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 512}
    model = gguf_samples.wide_model(**sizes)
    words = ["<unk>", "<end>", "the", "a", "of", "and", "to", "is"]
    model.save_pretrained(folder / "my-model")
    checkpoint_samples.tiny_tokenizer(words).save_pretrained(folder / "my-model")
    smol = folder / "HuggingFaceTB/SmolLM2-135M-Instruct"
    gguf_samples.wide_model(vocab_size=512, **sizes).save_pretrained(smol)
    tiny_tokenizers.by_pattern(size=500).save_pretrained(smol)
    granite = folder / "ibm-granite/granite-3.1-1b-a400m-instruct"
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 512}
    checkpoint_samples.tiny_model("granitemoe", num_hidden_layers=1, **experts).save_pretrained(
        granite
    )
    checkpoint_samples.tiny_tokenizer(words).save_pretrained(granite)
    (folder / "notes.txt").write_text(" ".join(words[2:]))
    checkpoint_samples.write(folder / "my-model-awq", "awq", model)
    checkpoint_samples.write(folder / "my-llama-nvfp4", "nvfp4", model)
    gguf_samples.write(folder / "my-model-Q4_K_M.gguf", model, ["q4_k", "q6_k"])
    return folder


@pytest.fixture
def reader(files, tmp_path, monkeypatch, tuning_file, short_timings):
    """The folder and the environment of someone who types the examples, with less to time."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setattr(measure, "SPEED_RUNS", 1)
    monkeypatch.setattr(batches, "DEFAULT_TOKENS", 128)
    monkeypatch.setattr(tune_command, "_MOST_TOKENS", {"cpu": 2, "cuda": 2})
    monkeypatch.setattr(plan, "DEFAULT_FORMATS", ("int8",))
    for device in plan.SIZES:
        monkeypatch.setitem(plan.SIZES, device, plan.Sizes((64, 256), ((64, 256),), (1, 64, 512)))
        monkeypatch.setitem(plan.MIXTURES, device, (plan.Mixture(4, 2, 256, 256),))
    shapes = [model_shapes.LayerShape("", "", n, 256, held_out=n > 64) for n in (64, 72)]
    monkeypatch.setattr(model_shapes, "SHAPES", shapes)
    shrink_whole_models(monkeypatch)
    port = free_port()
    as_torchrun_sets = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in (as_torchrun_sets | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, str(value))
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def run_line(line):
    words = shlex.split(line, comments=True)
    start = words.index("tightbit")
    variables, arguments = dict(word.split("=", 1) for word in words[:start]), words[start + 1 :]
    if "cuda" in arguments and not torch.cuda.is_available():
        arguments = [{"cuda": "cpu"}.get(word, word) for word in arguments]
    if variables:
        assert run_program(sys.executable, "-m", "tightbit", *arguments, **variables).stdout, line
    else:
        status, out, err = run(*arguments)
        assert status == 0 and out, f"{line}: {err}"


@pytest.mark.usefixtures("reader")
@pytest.mark.parametrize("page", sorted(page for page in PAGES if any(examples(page))))
def test_examples_run_in_order(page):
    names = {}
    for language, text in examples(page):
        if language == "sh":
            run_line(text)
        elif find_spec("peft") is not None or "import peft" not in text:
            exec(compile(text, page, "exec"), names)
            assert "y" not in names or names["y"].isfinite().all(), text


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("python.md", [*tb.__all__, *tb.nn.__all__]),
        ("formats.md", tb.formats()),
        ("compat.md", [name for m in tb.compat.__all__ for name in getattr(tb.compat, m).__all__]),
    ],
)
def test_every_public_name_is_documented(page, names):
    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", PAGES[page])] == []


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}

    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?:docs/)?(\w+\.md)?(?:#([\w-]+))?\)", text):
            assert not anchor or anchor in anchors(target or page), f"{page}: {target}#{anchor}"
            assert (target or page) in PAGES, f"{page}: {target}"


def test_every_argument_is_documented():
    text = "".join(
        PAGES[f"{page}.md"]
        for page in ("python", "models", "optimize", "experts", "checkpoints", "tuning", "compat")
    )
    modules = [tb, tb.nn, *(getattr(tb.compat, name) for name in tb.compat.__all__)]
    missing = [
        f"{name}({argument})"
        for module in modules
        for name in module.__all__
        if inspect.isfunction(function := getattr(module, name))
        for argument in inspect.signature(function).parameters
        if not re.search(rf"(`|\(|, ){argument}(`|\)|,|=)", text)
    ]
    assert missing == []


def test_the_options_in_the_manual_are_those_of_the_commands():
    text = PAGES["cli.md"] + PAGES["checkpoints.md"]
    real = {name for command in COMMANDS.values() for each in command.params for name in each.opts}
    real = {name for name in real if name.startswith("--")}
    of_no_one_command = {
        "--help",
        "--version",
        "--profile",
        "--nproc-per-node",
        "--foreign-checkpoints",
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - of_no_one_command == real
