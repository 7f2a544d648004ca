"""Adapters train over weights that stay quantized."""

import gc

import pytest
import torch

import tightbit as tb
from support.comparisons import assert_same_bits

N, K = 96, 160


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["nvfp4", "int8", "q4_0"])
def test_autocast(device, format, dtype):
    layer = tb.nn.Linear.from_float(torch.nn.Linear(K, N).to(device), format)
    x = torch.randn(3, K).to(device).requires_grad_()
    with torch.autocast(device, dtype):
        y = layer(x)
        with torch.no_grad():
            assert_same_bits(layer(x), y)
            assert_same_bits(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), y)
    torch.compiler.reset()
    assert_same_bits(y, layer(x.to(dtype)))
    y.sum().backward()
    values = layer.weight.unpack().dequantize()
    tolerance = torch.finfo(dtype).eps * values.abs().sum(0).max().item()
    torch.testing.assert_close(x.grad, values.sum(0).expand(3, K), rtol=0, atol=tolerance)
    assert (layer.bias.grad == 3).all()


def test_no_expanded_weight_outlives_a_pass():
    def expanded_copies():
        gc.collect()
        return [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (N + 1, K)]

    layer = tb.nn.Linear.from_float(torch.nn.Linear(K, N + 1), "nvfp4")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(torch.randn(3, K, requires_grad=True))
    assert not saved and not expanded_copies()
    y.sum().backward()
    assert not expanded_copies()


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 8, bias=False)
        self.up = torch.nn.Linear(8, base.out_features, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def add_own_adapters(model):
    """Only in the first layer, so the gradient must cross the quantized ones after it."""
    attention = model.model.layers[0].self_attn
    attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    return model


def add_peft_adapters(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=16)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("adapt", [add_own_adapters, add_peft_adapters])
def test_lora_lowers_the_loss_of_an_nvfp4_model(tmp_path, device, adapt):
    from support import checkpoint_samples as samples

    samples.write(tmp_path, "nvfp4")
    model = adapt(tb.load(tmp_path).requires_grad_(False)).to(device).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    tokens, losses = samples.TOKENS.to(device), []
    for _ in range(25):
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
