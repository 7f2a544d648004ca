"""The real model, in this process and behind `vllm serve`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoTokenizer

import tightbit as tb
from engines import EXACT, OPTIONS, answers, assert_same_answers, engine
from support import checkpoint_samples as samples
from support import real_model
from support.child_process import free_port
from tiny_checkpoints import written

CACHE_BYTES = 2**28
REQUESTS = 16
PATIENCE = 600
"""Seconds, after which a server counts as hung."""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Saves the model in a format, once."""
    root = tmp_path_factory.mktemp("real")

    def save(format):
        if not (root / format).exists():
            model = tb.quantize_model(real_model.load()[0], format, scale_rule="absmax")
            tb.save(model, root / format, tokenizer=AutoTokenizer.from_pretrained(real_model.NAME))
        return root / format

    return save


@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3", "int4"])
def test_the_logits_are_those_of_load(saved, format):
    tokens = AutoTokenizer.from_pretrained(saved(format))(real_model.TEXT).input_ids
    with engine(saved(format), tightbit=EXACT, kv_cache_memory_bytes=CACHE_BYTES) as llm:
        found = answers(llm, [tokens[:40], tokens[60:71]])
    assert_same_answers(found, tb.load(saved(format), **EXACT))


@contextlib.contextmanager
def server(folder, log, port, *flags):
    options = OPTIONS | {"kv_cache_memory_bytes": CACHE_BYTES, "host": "127.0.0.1", "port": port}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags]
    for name, value in options.items():
        text = json.dumps(value) if isinstance(value, dict) else value
        command.append("--" + name.replace("_", "-") + ("" if value is True else f"={text}"))
    with log.open("w") as file:
        child = subprocess.Popen(
            [*command, "--quantization", "tightbit"],
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def wait_until_healthy(child, log, port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + PATIENCE
    while child.poll() is None and time.monotonic() < deadline:
        with (
            contextlib.suppress(OSError),
            opener.open(f"http://127.0.0.1:{port}/health", timeout=9),
        ):
            return
        time.sleep(0.5)
    pytest.fail(log.read_text()[-8000:])


def test_a_pipeline_of_two_stages_answers_concurrent_requests(saved, tmp_path):
    folder, log, port = saved("nvfp4"), tmp_path / "log", free_port()
    flags = ["--pipeline-parallel-size=2", f"--additional-config={json.dumps({'tightbit': EXACT})}"]
    chats = [[{"role": "user", "content": f"What comes after {n}?"}] for n in range(REQUESTS)]
    with server(folder, log, port, *flags) as child:
        wait_until_healthy(child, log, port)
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="unused",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

        def ask(messages):
            options = {"temperature": 0, "max_tokens": 8, "extra_body": {"return_token_ids": True}}
            return client.chat.completions.create(model=str(folder), messages=messages, **options)

        with ThreadPoolExecutor(REQUESTS) as pool:
            replies = list(pool.map(ask, chats))
    model, tokenizer = tb.load(folder, **EXACT), AutoTokenizer.from_pretrained(folder)
    for chat, reply in zip(chats, replies, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        answer = reply.choices[0].token_ids
        logits = samples.logits_of(model, torch.tensor([prompt + answer]))[0, len(prompt) - 1 : -1]
        chosen = logits.gather(1, torch.tensor(answer)[:, None])[:, 0]
        assert (logits.amax(1) - chosen <= 2e-4 * logits.abs().max()).all()
        assert reply.choices[0].message.content == tokenizer.decode(
            answer, skip_special_tokens=True
        )


def test_a_bad_checkpoint_stops_the_server_with_the_tensors_name(tmp_path):
    folder, log = written(tmp_path / "model", "nvfp4"), tmp_path / "log"
    name = "model.layers.1.mlp.up_proj.weight_global_scale"
    samples.edit_tensors(folder, {name: torch.zeros_like})
    with server(folder, log, free_port(), "--skip-tokenizer-init") as child:
        assert child.wait(PATIENCE) != 0
    assert f"tightbit.vllm: '{name}' must be finite and positive, got 0" in log.read_text()
