"""Gives an op derivatives that serve autograd, forward mode, `torch.func` and exported graphs.

They are under a second name, because an autograd kernel in Python doubles the host's time for a
call that needs none. An overload would not do: TorchScript tells those apart by their arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from tightbit._native.library import library

_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY
_count_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
# TorchScript is on its way out of torch.
is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)


def may_be_differentiated(*values: object) -> bool:
    """Whether a derivative may be taken through these, now or from a graph that is being traced.

    Tangents, and tensors under a transform such as vmap, do not show in `requires_grad`.
    """
    if forward_ad._current_level >= 0 or _is_transforming():
        return True
    if is_compiling():
        # Where torch has that flag, `is_exporting()` may be true under torch.compile too.
        if getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting():
            return True
    elif is_jit_tracing() or (_count_modes() and torch._C._get_dispatch_mode(_MAKE_FX) is not None):
        return True
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def version_of(w: Tensor) -> int | None:
    """A weight is not among the saved tensors, which hooks would copy or offload."""
    return w._version if type(w) is Tensor and not w.is_inference() else None


def define_differentiable(
    schema: str,
    compute: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    attach: Callable[[tuple[Any, ...], list[Tensor]], Tensor],
) -> Any:
    """The new op.

    Args:
        attach: Takes the op's arguments and its finished result, and applies a
            `_SingleLevelFunction`. As with torch's own ops, each level of `torch.func` comes there
            in turn, where an `autograd.Function` would go through all the levels itself. The result
            is in a list, so that autograd takes it for no input.
    """
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.tightbit, name).default

    def autograd_kernel(keys: torch._C.DispatchKeySet, *arguments: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            result = op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
        with enable_single_level_autograd_function():
            return attach(arguments, [result])

    library.impl(name, compute, "CompositeExplicitAutograd")
    library.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=library)
    return op
