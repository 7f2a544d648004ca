"""Shapes whose tiles do not fill a GPU: narrow tiles, split-K and stream-K."""

import random

import pytest
import torch

import tightbit as tb
from support import samples
from support.comparisons import assert_same_bits
from support.every_choice import check_case, pair_name
from tightbit._functional import explain
from tightbit._functional.operands import op_arguments

pytestmark = pytest.mark.gpu

PAIRS = [
    (torch.bfloat16, "nvfp4"),
    (torch.float16, "int4+zp"),
    (torch.bfloat16, "q4_k"),
    (torch.bfloat16, "int8"),
    ("int8+zp", "int8"),
    ("fp8_e4m3", "fp8_e4m3"),
]


def layout_of(pair):
    return "row", (1, 128) if pair[1] == "int4+zp" else "row"


def stream_k_choices(arguments):
    choices = enumerate(explain.choices(arguments))
    return [index for index, choice in choices if "stream_k=1" in choice.configuration]


@pytest.mark.parametrize("pair", PAIRS, ids=pair_name)
@pytest.mark.parametrize("shape", [(150, 17_540, 1280), (333, 2184, 2304), (400, 4361, 2048)])
def test_partial_waves(hopper, pair, shape):
    """Tiles of two parts and of more, the last of which overlaps. TMA cannot write rows of 4361."""
    draw = random.Random(f"{pair} {shape}")
    forms = ["standard", "packed"] if pair[1] == "nvfp4" else ["packed"]
    check_case(hopper, draw, pair, layout_of(pair), shape, True, forms)


@pytest.mark.parametrize("m", range(40, 256, 16))
def test_every_width_of_tile(hopper, m):
    pair = PAIRS[m // 16 % 2]
    check_case(hopper, random.Random(m), pair, layout_of(pair), (m, 136, 256), True, ["packed"])


@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[-1]], ids=pair_name)
def test_stream_k_repeats_its_bits_on_a_busy_gpu(hopper, pair):
    """Other streams hold some of the SMs, so its CTAs run and finish in any order."""
    x = samples.operand(pair[0], (333, 4096), device="cuda")
    w = tb.pack(samples.operand(pair[1], (2184, 4096), device="cuda"))
    arguments = op_arguments(x, w, out_dtype=torch.float32)
    indexes = stream_k_choices(arguments)
    assert indexes
    streams = [torch.cuda.Stream() for _ in range(3)]
    for index in indexes:
        expected = explain.run_choice(arguments, index)
        torch.cuda.synchronize()
        outputs = []
        for stream in streams * 4:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(random.Random(len(outputs)).randrange(200_000))
                outputs.append(explain.run_choice(arguments, index))
        torch.cuda.synchronize()
        for out in outputs:
            assert_same_bits(out, expected, index)


def test_stream_k_replays_in_a_graph(hopper):
    x = torch.randn(150, 2048, device="cuda").bfloat16()
    w = tb.pack(samples.operand("nvfp4", (17_540, 2048), device="cuda"))
    arguments = op_arguments(x, w)
    index = stream_k_choices(arguments)[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [explain.run_choice(arguments, index) for _ in range(3)]
    for _ in range(3):
        x.normal_()
        graph.replay()
        for out in outputs:
            assert_same_bits(out, explain.run_choice(arguments, index))
