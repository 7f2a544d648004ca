"""`tightbit generate`."""

import io
import math
import sys
from typing import Annotated, Any

import torch
import typer

from tightbit._core.file_errors import blaming
from tightbit.checkpoints._location import Location
from tightbit.checkpoints.conventions.gguf.tokenizer import gguf_tokenizer
from tightbit.cli._models import DTYPES, StoredModel, context_length, is_causal
from tightbit.cli._options import (
    ActivationsOption,
    CheckpointArgument,
    DeviceOption,
    DtypeOption,
    JsonOption,
    choose_one,
    parse_activations,
    select_device,
)
from tightbit.cli._terminal import CommandError, first_line, show_json


def generate(
    model: CheckpointArgument,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="What to ask or continue, in quotes.")
    ],
    tokens: Annotated[
        int, typer.Option(min=1, max=2**24, metavar="N", help="Write at most so many tokens.")
    ] = 256,
    temperature: Annotated[
        float, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = 0.0,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**63 - 1, metavar="N", help="For a temperature above 0."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    activations: ActivationsOption = "auto",
    dtype: DtypeOption = "auto",
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a model, quantized or not, and stream its answer."""
    wanted = parse_activations(activations)
    dtype = choose_one("--dtype", dtype, DTYPES)
    if not math.isfinite(temperature):
        raise CommandError(f"--temperature must be finite, got {temperature}")
    if not prompt:
        raise CommandError("the prompt is empty")
    where = torch.device(select_device(device).device)
    stored = StoredModel(model)
    loaded = stored.load(where, dtype, wanted)
    if not is_causal(loaded):
        raise CommandError(f"'{model}' is a {type(loaded).__name__}, not a causal language model")
    tokenizer = _tokenizer(stored.location, loaded.config)
    ids = _encode(stored.location, tokenizer, prompt, raw)
    room = _room(loaded.config, ids)

    torch.seed() if seed is None else torch.manual_seed(seed)
    sampling = (
        {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    )
    from tightbit.cli._streamer import Streamer

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    stream = Streamer(tokenizer, prints=not as_json)
    inputs = torch.tensor([ids], device=where)
    try:
        with torch.inference_mode():
            loaded.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=min(tokens, room),
                num_beams=1,
                streamer=stream,
                **sampling,
            )
    except (RuntimeError, ValueError) as error:
        raise CommandError(f"cannot run '{model}': {first_line(error)}") from None
    _report(stream, len(ids), str(where), as_json)


def _tokenizer(location: Location, config: Any) -> Any:
    import transformers

    if location.gguf is not None:
        return gguf_tokenizer(location)
    with blaming(f"cannot load the tokenizer of '{location.name}'"):
        return transformers.AutoTokenizer.from_pretrained(
            location.name, config=config, trust_remote_code=False
        )


def _encode(location: Location, tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    with blaming(f"the tokenizer of '{location.name}' cannot take the prompt"):
        if not tokenizer.encode(prompt, add_special_tokens=False):
            raise CommandError("it finds no tokens. Are its files missing?")
        if raw or not tokenizer.chat_template:
            return list(tokenizer.encode(prompt))
        chat = [{"role": "user", "content": prompt}]
        ids = list(
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        )
        if location.gguf is None:
            return ids
        # llama.cpp gives a chat the BOS that its template leaves out.
        plain = tokenizer(prompt, return_special_tokens_mask=True)
        bos = plain.input_ids[: plain.special_tokens_mask[0]]
        return ids if ids[: len(bos)] == bos else bos + ids


def _room(config: Any, ids: list[int]) -> int:
    """How many tokens can follow these."""
    if max(ids) >= config.get_text_config().vocab_size:
        raise CommandError(f"the tokenizer gives token {max(ids)}, which the model lacks")
    context = context_length(config)
    if len(ids) >= context:
        raise CommandError(
            f"the prompt has {len(ids)} tokens, and the model reads {context} at most"
        )
    return context - len(ids)


def _report(stream: Any, prompt_tokens: int, device: str, as_json: bool) -> None:
    start, first, *later = stream.times
    speed = len(later) / (later[-1] - first) if later else None
    if as_json:
        show_json(
            {
                "text": stream.text,
                "device": device,
                "prompt_tokens": prompt_tokens,
                "prompt_seconds": first - start,
                "tokens": 1 + len(later),
                "tokens_per_second": speed,
            }
        )
        return
    written = "1 token" if speed is None else f"{1 + len(later)} tokens at {speed:.1f} tokens/s"
    read = f"after a prompt of {prompt_tokens} in {first - start:.2f} s"
    print(f"\n{written} on {device}, {read}", file=sys.stderr)
