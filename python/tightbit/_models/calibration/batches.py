"""The inputs that a model is calibrated on, from whatever form they were given in."""

import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tightbit._core.file_errors import FileError, blaming, reason_of
from tightbit._models.calibration.documents import read_documents
from tightbit._models.calibration.sampling import Prompts, prompts_of, sample_windows
from tightbit._models.calibration.twin import Twin
from tightbit._models.progress import Progress
from tightbit._models.recipe import LEAST_TOKENS
from tightbit._models.source import source_of

AUTO = "auto"
DEFAULT_TOKENS = 2**15
_SHORTEST_WINDOW, _LONGEST_WINDOW, _WINDOWS = 512, 2048, 128
_TOKENS_A_BATCH = 2048
_CHARACTERS_A_TOKEN = 32
"""More than any text averages."""


class CalibrationError(FileError):
    """Its message lacks the name of the caller, which `public` adds."""


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, twin: Twin) -> Any:
        args, kwargs = tree_map(twin.place, (self.args, self.kwargs))
        parameters = inspect.signature(twin.model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        is_cached = getattr(getattr(twin.model, "config", None), "use_cache", False)
        if "use_cache" in parameters or (takes_any and is_cached):
            kwargs = kwargs | {"use_cache": False}
        # A model may write to its input.
        args, kwargs = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, (args, kwargs))
        try:
            return twin.model(*args, **kwargs)
        except (FileError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CalibrationError(
                f"the model cannot run a batch of the calibration: {reason_of(error)}"
            ) from error

    def rows(self, x: Tensor) -> Tensor:
        """A layer's input as a matrix, without the tokens that only pad the batch."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == x.shape[:-1] and not mask.all():
            return x[mask.to(x.device) != 0]
        return x.reshape(-1, x.shape[-1])


def batches_of(
    given: Any, twin: Twin, tokens: int | None, seed: int, progress: Progress
) -> list[Batch]:
    """`tokens` limits the text that is sampled or tokenized here."""
    tokens = tokens or DEFAULT_TOKENS
    if isinstance(given, str) and given == AUTO:
        model = twin.model
        if not is_language_model(model):
            raise CalibrationError(
                f"only a causal language model can write its own calibration text, got a "
                f"{type(model).__name__}: give batches of its inputs as calibration"
            )
        length = _window(model, tokens)
        count = -(-tokens // length)
        return _split(sample_windows(twin, _prompts(model), count, length, seed, progress))
    if isinstance(given, (str, os.PathLike)):
        given = read_documents(Path(given).expanduser(), tokens * _CHARACTERS_A_TOKEN)
    elif isinstance(given, Tensor):
        return _checked(_split(given) if _is_ids(given) else [Batch((given,), {})])
    items = [given] if isinstance(given, Mapping) else list(given)
    if items and all(map(_is_text, items)):
        return _split(_windows(twin.model, items, tokens))
    return _checked(list(map(_batch, items)))


def _checked(batches: list[Batch]) -> list[Batch]:
    def has_values(batch: Batch) -> bool:
        return any(not isinstance(x, Tensor) or x.numel() for x in tree_leaves(tuple(batch)))

    if not (kept := list(filter(has_values, batches))):
        raise CalibrationError("calibration must hold at least one batch that is not empty")
    return kept


def _is_ids(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and x.dim() in (1, 2)


def _is_text(item: Any) -> bool:
    """A string, or the messages of a chat."""
    is_chat = isinstance(item, list) and all(isinstance(m, Mapping) and "role" in m for m in item)
    return isinstance(item, str) or (is_chat and bool(item))


def _batch(item: Any) -> Batch:
    if isinstance(item, Mapping):
        return Batch((), dict(item))
    if isinstance(item, Tensor):
        return Batch((torch.atleast_2d(item) if _is_ids(item) else item,), {})
    if isinstance(item, (tuple, list)):
        return Batch(tuple(item), {})
    raise CalibrationError(
        "calibration must hold only texts, or only batches: tensors, tuples of arguments or dicts "
        f"of them. Got a {type(item).__name__}"
    )


def _split(windows: Tensor | Iterable[Tensor]) -> list[Batch]:
    """The first batch is one window, as the model is traced on it."""
    rows = list(torch.atleast_2d(windows) if isinstance(windows, Tensor) else windows)
    groups: list[list[Tensor]] = []
    for row in rows:
        last = groups[-1] if len(groups) > 1 else []
        if last and len(last[0]) == len(row) and (len(last) + 1) * len(row) <= _TOKENS_A_BATCH:
            last.append(row)
        else:
            groups.append([row])
    return [Batch((torch.stack(group),), {}) for group in groups]


def is_language_model(model: Any) -> bool:
    can_generate = hasattr(model, "can_generate") and model.can_generate()
    return can_generate and not model.config.is_encoder_decoder


def _window(model: Any, tokens: int) -> int:
    length = min(max(tokens // _WINDOWS, _SHORTEST_WINDOW), _LONGEST_WINDOW, tokens)
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(length, context) if isinstance(context, int) and context > 0 else length


def _tokenizer(model: Any) -> Any:
    source = source_of(model) if hasattr(model, "name_or_path") else ""
    advice = "give batches of token ids as calibration"
    if not source:
        raise CalibrationError(f"this {type(model).__name__} names no tokenizer: {advice}")
    import transformers

    with blaming(f"the tokenizer of {source!r} cannot be loaded, so {advice}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CalibrationError(f"{source!r} has no tokenizer: {advice}")
    return tokenizer


def _prefix(tokenizer: Any) -> list[int]:
    starts = (tokenizer.bos_token_id, tokenizer.cls_token_id)
    return [first for first in tokenizer.encode(".")[:1] if first in starts]


def _prompts(model: Any) -> Prompts:
    try:
        tokenizer = _tokenizer(model)
    except FileError:
        first = getattr(model.config.get_text_config(), "bos_token_id", None)
        return prompts_of(model, None, [first] if isinstance(first, int) else [])
    return prompts_of(model, tokenizer, _prefix(tokenizer))


def _windows(model: Any, documents: list[Any], tokens: int) -> list[Tensor]:
    """Spread evenly over the text, if that is longer than is wanted."""
    tokenizer = _tokenizer(model)
    ids: list[int] = []
    for document in documents:
        text = document if isinstance(document, str) else _chat(tokenizer, document)
        if text.strip():
            ids += [tokenizer.eos_token_id] if ids and tokenizer.eos_token_id is not None else []
            ids += tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if len(ids) < LEAST_TOKENS:
        raise CalibrationError(
            f"the calibration text must have at least {LEAST_TOKENS} tokens, got {len(ids)}"
        )
    start, length = _prefix(tokenizer), _window(model, tokens)
    step = length - len(start)
    found = -(-len(ids) // step)
    count = min(found, -(-tokens // length))
    firsts = (index * found // count * step for index in range(count))
    return [torch.tensor(start + ids[first : first + step]) for first in firsts]


def _chat(tokenizer: Any, messages: list[Mapping[str, Any]]) -> str:
    with blaming("the calibration holds a chat that the model's template cannot render"):
        if tokenizer.chat_template is None:
            return "\n\n".join(message["content"] for message in messages)
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
