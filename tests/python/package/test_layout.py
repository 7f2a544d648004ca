"""The folders show the design: each imports only from those before it."""

import ast
import re

from support import ROOT

PYTHON = "_native _core _functional nn _models _tuning checkpoints integrations compat cli"
NATIVE = "base numeric formats backend reference cpu cuda ops bench"


def upward(order, edges):
    rank = order.split().index
    return sorted({(file, to) for file, own, to in edges if rank(to) > rank(own)})


def python_imports():
    package = ROOT / "python/tightbit"
    for file in package.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tightbit."):
                yield file.name, file.relative_to(package).parts[0], node.module.split(".")[1]


def native_includes():
    for file in (ROOT / "src").rglob("*.*"):
        for folder in re.findall(r'#include "(?!tightbit/)(\w+)/', file.read_text()):
            yield file.name, file.relative_to(ROOT / "src").parts[0], folder


def test_the_package():
    assert upward(PYTHON, python_imports()) == []


def test_the_native_library():
    edges = list(native_includes())
    assert upward(NATIVE, edges) == []
    assert ("cuda", "cpu") not in {edge[1:] for edge in edges}
