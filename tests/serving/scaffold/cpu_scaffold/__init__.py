"""Runs vLLM's CUDA wheel on a CPU, with torch in the place of its compiled CPU kernels.

Its scheduler, runner, loaders, models and layers stay its own. Sampling is always greedy.
"""


def platform():
    return "cpu_scaffold.torch_platform.TorchPlatform"


def install():
    import torch
    from vllm import _cpu_ops
    from vllm.model_executor.models import registry

    from cpu_scaffold import attention, batches

    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
    # It would import all of vLLM again for each architecture, to keep CUDA out of this process.
    registry._run_in_subprocess = lambda function: function()
    for module in (attention, batches):
        for name, function in vars(module).items():
            if "cpu" in name:
                assert hasattr(_cpu_ops, name), name
                setattr(_cpu_ops, name, function)
