"""What each rank of test_parallel.py runs under torchrun, on a folder of checkpoints."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tightbit as tb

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


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    results = {}
    for path in sorted(filter(Path.is_dir, folder.iterdir())):
        try:
            results[path.name] = observe(path, mesh)
        except ValueError as error:
            results[path.name] = str(error)
    try:
        tb.load(folder / "floats", device_mesh=mesh).save_pretrained(folder / "floats" / "saved")
    except ValueError as error:
        results["saved"] = str(error)
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
