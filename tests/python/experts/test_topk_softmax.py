"""topk_softmax, against a stable sort in float64."""

import pytest
import torch

import tightbit as tb


def exact(logits, k, renormalize):
    values, ids = logits.cpu().double().sort(dim=-1, descending=True, stable=True)
    return values[..., : k if renormalize else None].softmax(-1)[..., :k], ids[..., :k]


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_it_takes_the_first_of_equal_logits(device, dtype, renormalize):
    for shape, k in [((1, 128), 8), ((2, 70, 5), 5), ((33,), 1), ((9, 1000), 32), ((0, 8), 2)]:
        logits = (torch.randn(shape) * 8).round().div(4).to(device, dtype)
        weights, ids = tb.topk_softmax(logits, k, renormalize=renormalize)
        expected = exact(logits, k, renormalize)
        assert (weights.dtype, ids.dtype) == (torch.float32, torch.int64)
        assert torch.equal(ids.cpu(), expected[1])
        torch.testing.assert_close(weights.cpu().double(), expected[0], rtol=1e-5, atol=0)


def test_logits_that_are_not_finite(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[0, -nan, 1, nan], [-inf, 3e38, -inf, -3e38], [-inf, -inf, 2, -inf]])
    weights, ids = tb.topk_softmax(logits.T.contiguous().to(device).T, 2)
    assert ids.tolist() == [[1, 3], [1, 3], [2, 0]]
    assert weights[0].isnan().all()
    assert weights[1:].tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize("renormalize", [True, False])
def test_gradients_and_the_compiler(renormalize):
    def loss(route, logits):
        return (route(logits, 3, renormalize=renormalize)[0] * torch.arange(3)).sum()

    logits = torch.randn(4, 16, requires_grad=True)
    compiled = torch.compile(tb.topk_softmax, backend="aot_eager", fullgraph=True)
    grads = [
        torch.autograd.grad(loss(f, logits), logits) for f in (exact, tb.topk_softmax, compiled)
    ]
    torch.testing.assert_close(grads[1:], [grads[0]] * 2)


def test_bad_arguments():
    logits = torch.randn(2, 40)
    for given, k, message in [
        (logits, 0, "from 1 to 32, got 0"),
        (logits, 33, "from 1 to 32, got 33"),
        (logits[:, :4], 5, "from 1 to 4, got 5"),
        (logits, 2.0, "k must be an integer"),
        (logits.int(), 2, "logits must be"),
        (logits[0, 0], 1, "at least one axis"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tb.topk_softmax(given, k)
