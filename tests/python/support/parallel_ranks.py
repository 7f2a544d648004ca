"""What each rank of test_parallel.py runs under torchrun, on a folder of checkpoints."""

import torch

import tightbit as tb
from support.ranks import record

TOKENS = torch.tensor([[5, 9, 63, 2, 40, 17, 31, 32]])


def observe(path, mesh=None):
    model = tb.load(path, activations=None, device_mesh=mesh)
    inputs = torch.randn(1, 8, model.config.hidden_size, generator=torch.manual_seed(0))
    model(inputs_embeds=inputs.requires_grad_(), labels=TOKENS).loss.backward()
    with torch.no_grad():
        return {
            "logits": model(TOKENS).logits,
            "rounded logits": tb.load(path, device_mesh=mesh)(TOKENS).logits,
            "gradient": inputs.grad,
            "tokens": model.generate(TOKENS, max_new_tokens=4),
            "bytes": sum(
                t.untyped_storage().nbytes() for t in (*model.parameters(), *model.buffers())
            ),
        }


def save(folder, mesh):
    tb.load(folder / "floats", device_mesh=mesh).save_pretrained(folder / "floats" / "saved")


if __name__ == "__main__":
    record(observe, save)
