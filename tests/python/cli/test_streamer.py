"""`tightbit generate` shows exactly the text that its tokens decode to."""

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tightbit.cli._streamer import Streamer


def test_indentation_and_split_characters_survive_and_escapes_do_not(capsys):
    pieces = ["▁if", "<0x0A>", "▁▁▁", "▁caf", "<0xC3>", "<0xA9>", "<0x1B>", "▁end"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    streamer = Streamer(PreTrainedTokenizerFast(tokenizer_object=backend), prints=True)
    streamer.put(torch.tensor([[7, 7]]))
    for token in range(len(pieces)):
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert streamer.text == "if\n    café\x1b end"
    assert capsys.readouterr().out == "if\n    café end\n"
    assert len(streamer.times) == 1 + len(pieces)
