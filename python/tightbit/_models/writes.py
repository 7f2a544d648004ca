"""Finds the layers whose weight a parent's `forward` writes to, as RWKV's rescales some."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator

from torch.nn import Module


def written_layers(model: Module) -> set[Module]:
    """Each write would quantize them again, and add error."""
    found: set[Module] = set()
    for parent in model.modules():
        paths = _written_paths(type(parent)) if parent._modules else ()  # type: ignore[arg-type]
        for name, module in parent.named_modules() if paths else ():
            parts = tuple(part for part in name.split(".") if not part.isdigit())
            if any(parts[-len(path) :] == path for path in paths):
                found.add(module)
    return found


@functools.cache
def _written_paths(kind: type) -> frozenset[tuple[str, ...]]:
    """The attributes that lead to each such layer, in `forward` and the methods that it calls."""
    paths: set[tuple[str, ...]] = set()
    waiting, seen = ["forward"], {"forward"}
    while waiting:
        for node in _nodes(inspect.getattr_static(kind, waiting.pop(), None)):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                method, owner = node.func.attr, node.func.value
                if isinstance(owner, ast.Name) and owner.id == "self" and method not in seen:
                    seen.add(method)
                    waiting.append(method)
                elif method.endswith("_") and not method.endswith(("__", "requires_grad_")):
                    paths.add(_layer_path(owner))
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                paths.add(_layer_path(node))
    return frozenset(filter(None, paths))


def _nodes(function: object) -> Iterator[ast.AST]:
    if not inspect.isfunction(function) or function.__module__.startswith("torch."):
        return iter(())
    try:
        return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):  # Without the source, its writes are carried out.
        return iter(())


def _layer_path(node: ast.AST) -> tuple[str, ...]:
    """`("a", "b")` for `x.a[i].b.weight.data[j]`, and nothing for what is not a weight."""
    names: list[str] = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        if isinstance(node, ast.Attribute) and (names or node.attr != "data"):
            names.append(node.attr)
        node = node.value
    return tuple(reversed(names[1:])) if names[:1] == ["weight"] else ()
