"""The public names and their arguments are permanent. Those of `compat` are also upstream's.

A new one is a promise too, so it must be added to data/public-names.txt.
"""

import inspect

import tightbit as tb
from support import DATA

PINNED = DATA / "public-names.txt"


def arguments_of(function):
    signature = inspect.signature(function)
    plain = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return signature.replace(parameters=plain, return_annotation=signature.empty)


def describe(path, value):
    """A line for this object, and for each public one in it."""
    if inspect.ismodule(value):
        members = value.__all__
    elif inspect.isclass(value):
        own = {*vars(value), *inspect.get_annotations(value)}
        members = sorted(name for name in own if not name.startswith("_"))
        # Its constructor is for `pack` alone.
        yield path if value is tb.PackedWeight else f"{path}{arguments_of(value)}"
    else:
        members = ()
        if inspect.isroutine(value):
            yield f"{path}{arguments_of(value)}"
        elif hasattr(value, "overloads"):
            yield f"{path}: {value.default._schema}"
        else:
            yield path
    for name in members:
        yield from describe(f"{path}.{name}", getattr(value, name, None))


def test_the_public_names_are_the_pinned_ones():
    assert list(describe("tightbit", tb)) == PINNED.read_text().splitlines()


def test_the_main_modules_show_no_other_function_or_class():
    for module in (tb, tb.nn, tb.compat):
        shown = {n for n, value in vars(module).items() if callable(value) and n[0] != "_"}
        assert shown <= set(module.__all__)
