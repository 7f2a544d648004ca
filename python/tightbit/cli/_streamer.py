"""transformers' streamer, with the time of each token. Importing this imports transformers."""

import re
import time
from typing import Any

import torch
from transformers import TextStreamer

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, prints: bool) -> None:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        super().__init__(tokenizer, skip_prompt=True, **options)
        self._prints = prints
        self.times: list[float] = []
        """When the prompt came, and then each new token."""
        self.text = ""

    def put(self, value: torch.Tensor) -> None:
        super().put(value)
        if self.times and not self.token_cache:
            # It decodes each line afresh, and SentencePiece would drop a space of the indentation.
            self.token_cache = value.flatten().tolist()
            self.print_len = len(self.tokenizer.decode(self.token_cache, **self.decode_kwargs))
        self.times.append(time.perf_counter())

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if self._prints:
            super().on_finalized_text(_CONTROL_CHARACTERS.sub("", text), stream_end)
