"""Published models of several kinds are quantized, saved, and run again in a fresh process."""

from pathlib import Path

import pytest
import torch

import tightbit as tb
from support.checkpoint_samples import layers_of
from support.child_process import run_python
from support.cli_runner import run_json
from support.comparisons import assert_same_bits
from support.round_trip import aligned, float_names, stored_names

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in floats")

TEXT = "The lighthouse keeper climbed the stairs to light the lamp."
USERS = """
import transformers

def sentences(name, **options):
    from sentence_transformers import SentenceTransformer
    user = SentenceTransformer(name, device="cpu", model_kwargs=options)
    return user, user, lambda: user.encode([TEXT, "A ship sails."], convert_to_tensor=True)

def speech(name, **options):
    task = "automatic-speech-recognition"
    user = transformers.pipeline(task, name, device="cpu", model_kwargs=options)
    times = torch.arange(16000) / 16000
    sound = (torch.sin(1400 * times) * torch.sin(20 * times)).numpy()
    features = user.feature_extractor(sound, sampling_rate=16000, return_tensors="pt")
    # One token's error would be chance: it doubles or halves with the last bits of the features.
    start = user.tokenizer(TEXT, return_tensors="pt").input_ids
    def run():
        text = user(sound, generate_kwargs={"max_new_tokens": 8, "language": "en"})["text"]
        logits = user.model(**features, decoder_input_ids=start).logits.flatten()
        return torch.cat([logits, torch.tensor([*text.encode().ljust(64)[:64]]) / 1000])
    return user.model, user, run

def translation(name, **options):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("Translate to German: " + TEXT, return_tensors="pt")
    return model, model, lambda: model(**inputs, labels=inputs.input_ids).logits

def images(name, **options):
    from PIL import Image
    user = transformers.pipeline("image-classification", name, device="cpu", model_kwargs=options)
    picture = Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50).convert("RGB")
    inputs = user.image_processor(picture, return_tensors="pt")
    return user.model, user.model, lambda: user.model(**inputs).logits

def text(name, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return model, model, lambda: model(**inputs).logits.log_softmax(-1)
"""
"""Each loads a model as its users do, and gives it, what they save, and a function that runs it."""

MODELS = {
    "sentences": ("sentence-transformers/all-MiniLM-L6-v2", "nvfp4", 0.25),
    "translation": ("google/flan-t5-small", "int8", 0.05),
    "speech": ("openai/whisper-tiny", "int8", 0.06),
    "images": ("google/vit-base-patch16-224", "int4", 0.3),
    "text": ("openai-community/gpt2", "int8", 0.05),
}
"""The last is a bound on the relative error against floats. Noise would give about 1."""


@pytest.mark.parametrize("user", MODELS)
@torch.no_grad()
def test_the_same_outputs_in_a_fresh_process(tmp_path, user):
    name, format, bound = MODELS[user]
    if user == "sentences":
        pytest.importorskip("sentence_transformers")
    exec(USERS, names := {"torch": torch, "TEXT": TEXT})
    try:
        model, saver, run = names[user](name)
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    floats = run()
    tb.optimize(tb.quantize_model(aligned(model), format))
    expected = run()
    assert 0 < (expected - floats).norm() < bound * floats.norm()
    saver.save_pretrained(str(tmp_path / "saved"))
    run_json(
        "quantize", name, "--format", format, "--output", tmp_path / "command", "--device", "cpu"
    )
    assert len(layers_of(tb.load(tmp_path / "command"))) == len(layers_of(model))

    code = f"""
TEXT = {TEXT!r}
os.chdir({str(tmp_path)!r})
with torch.no_grad():
    config = tb.TightbitConfig()
    runs = [{user}(name, quantization_config=config)[2] for name in ("saved", "command")]
    torch.save([run() for run in runs], "outputs.pt")
"""
    run_python(USERS + code, OMP_NUM_THREADS=str(torch.get_num_threads()))
    for output in torch.load(tmp_path / "outputs.pt"):
        assert_same_bits(output, expected)


@pytest.mark.parametrize(
    "name", ["facebook/wav2vec2-base-960h", "distilbert/distilbert-base-uncased"]
)
def test_load_and_save_keep_the_published_names(tmp_path, name):
    from huggingface_hub import hf_hub_download

    try:
        file = hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    tb.save(tb.quantize_model(tb.load(name), "int8"), tmp_path)
    assert float_names(tmp_path) - {"wav2vec2.masked_spec_embed"} == stored_names(Path(file).parent)
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path)).__name__.startswith(
        ("Wav", "Bert", "Distil")
    )
