"""What each rank of test_expert_devices.py runs under torchrun, on a folder of checkpoints."""

import torch

import tightbit as tb
from support.ranks import record

TOKENS = torch.tensor([[5, 9, 63, 2, 40, 17, 31, 32]])


def observe(path, mesh=None):
    apart = {"experts_device": "cpu"} if mesh and path.name == "apart" else {}
    model = tb.load(path, activations=None, device_mesh=mesh, **apart)
    inputs = torch.randn(1, 8, model.config.hidden_size, generator=torch.manual_seed(0))
    model(inputs_embeds=inputs.requires_grad_(), labels=TOKENS).loss.backward()
    stacks = (m.weight for m in model.modules() if isinstance(m, tb.nn.GroupedLinear))
    with torch.no_grad():
        return {
            "logits": model(TOKENS).logits,
            "gradient": inputs.grad,
            "tokens": model.generate(TOKENS, max_new_tokens=4),
            "stacks": [stack.dequantize() for stack in stacks],
        }


def save(folder, mesh):
    tb.save(tb.load(folder / "gpt_oss", device_mesh=mesh), folder / "gpt_oss" / "saved")


if __name__ == "__main__":
    record(observe, save)
