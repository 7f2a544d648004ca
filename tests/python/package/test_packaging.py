"""What the library asks of a system, what a failed import says, and what the packages hold."""

import ensurepip
import os
import re
import shutil
import sys
import tarfile
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

import tightbit as tb
from support import ROOT
from support.child_process import run_program
from tightbit._native.library import LIBRARY_PATH
from tightbit._native.targets import built_targets

PACKAGE = LIBRARY_PATH.parent
SYSTEM_LIBRARY = r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d|ld-linux.*"
STABLE_SYMBOL = r"(aoti_torch|torch)_\w+"


def output_of(*command, **options):
    return run_program(*command, **options).stdout


def run_against(folder, code):
    """Runs with the tightbit in that folder. `-S` keeps an editable install out of the way."""
    path = os.pathsep.join([str(folder), str(Path(torch.__file__).parents[1])])
    return output_of(sys.executable, "-S", "-c", code, cwd=folder, PYTHONPATH=path)


@pytest.fixture(scope="module")
def dist():
    if "TIGHTBIT_DIST" not in os.environ:
        pytest.skip("needs TIGHTBIT_DIST to name the folder that `make wheel` wrote")
    return Path(os.environ["TIGHTBIT_DIST"])


@pytest.fixture(scope="module")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path


def test_the_library_needs_only_torch_and_the_system():
    """So no GPU driver, CUDA runtime, second OpenMP or libpython, and no path of the builder's."""
    entries = re.findall(
        r"\((NEEDED|RPATH|RUNPATH)\).*\[(.*)\]", output_of("readelf", "-d", LIBRARY_PATH)
    )
    others = [entry for entry in entries if not re.fullmatch(SYSTEM_LIBRARY, entry[1])]
    assert others == [("NEEDED", "libtorch_cpu.so")]


def test_the_library_takes_only_the_stable_abi_from_torch():
    lines = output_of("nm", "--dynamic", "--undefined-only", LIBRARY_PATH).splitlines()
    # The system's symbols have a version after an @.
    taken = [name for kind, name in map(str.split, lines) if kind == "U" and "@" not in name]
    assert "torch_parallel_for" in taken
    assert [name for name in taken if not re.fullmatch(STABLE_SYMBOL, name)] == []


def test_the_library_exports_nothing():
    assert output_of("nm", "--dynamic", "--defined-only", "--demangle", LIBRARY_PATH) == ""


def test_the_version_is_that_of_the_header():
    header = (ROOT / "include/tightbit/version.h").read_text()
    assert ".".join(re.findall(r"#define TIGHTBIT_VERSION_\w+ (\d+)", header)) == tb.__version__


@pytest.mark.skipif(not Path("/usr/bin/cmake").exists(), reason="needs the system's CMake")
def test_pip_configures_the_build_with_the_systems_cmake(tmp_path):
    """`make` brings a newer one. In the place of the library, this builds a target that is free."""
    pytest.importorskip("scikit_build_core")
    settings = (
        f"build-dir={tmp_path}/build",
        "build.targets=rebuild_cache",
        "install.components=none",
    )
    output_of(
        *(sys.executable, "-m", "pip", "wheel", ROOT, "--no-deps", "--no-build-isolation"),
        *(f"--wheel-dir={tmp_path}", *(f"--config-settings={each}" for each in settings)),
        CMAKE_EXECUTABLE="/usr/bin/cmake",
    )
    assert (
        "CMAKE_COMMAND:INTERNAL=/usr/bin/cmake" in (tmp_path / "build/CMakeCache.txt").read_text()
    )
    commands = (tmp_path / "build/compile_commands.json").read_text()
    assert "linear_ops.cpp" in commands
    assert "generic.cu" in commands or not built_targets("cuda")


def test_the_pip_that_python_bundles_takes_every_command_of_the_manual():
    bundled = sorted(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"))
    text = (ROOT / "docs/install.md").read_text().replace(" && ", "\n")
    commands = re.findall(r"^pip install ([^$\n]*)$", text, re.MULTILINE)
    code = f"""
import shlex, sys
sys.path[:0] = {list(map(str, bundled))}
from pip._internal.commands import create_command
from pip._internal.req.constructors import install_req_from_line
for command in {commands}:
    for requirement in create_command("install").parse_args(shlex.split(command))[1]:
        print(install_req_from_line(requirement).link)
"""
    assert "git+file://localhost/" in output_of(sys.executable, "-c", code, cwd=ROOT)


def test_the_cpp_in_the_manual_is_that_of_the_example():
    (shown,) = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)
    assert textwrap.indent(shown, "  ") in (ROOT / "examples/cpp/multiply.cpp").read_text()


@pytest.mark.parametrize(
    ("version", "library", "words"),
    [
        ("2.9.1+cu128", b"", ["2.10 or later", "2.9.1+cu128", "pip install --upgrade torch"]),
        ("2.10.0", None, ["not built", "make build"]),
        ("2.10.0a0+git5e1f", b"cut short", ["2.10.0a0+git5e1f", "too short", "from source"]),
    ],
    ids=["old torch", "no library", "a library that does not load"],
)
def test_a_failed_import_says_what_to_do_every_time(tmp_path, version, library, words):
    copy = shutil.copytree(PACKAGE, tmp_path / "tightbit", ignore=shutil.ignore_patterns("*.so"))
    if library is not None:
        (copy / LIBRARY_PATH.name).write_bytes(library)
    code = f"""
import torch
torch.__version__, errors = {version!r}, []
for _ in range(2):
    try:
        import tightbit
    except ImportError as error:
        errors.append(error)
print(*errors, sep="\\n")
"""
    first, second = run_against(tmp_path, code).splitlines()
    assert first == second
    assert [word for word in words if word not in first] == []


@pytest.mark.skipif(
    bool(built_targets("cuda")) or not torch.cuda.is_available(),
    reason="needs a GPU, and a build without CUDA",
)
def test_a_cpu_only_build_says_what_to_do_with_a_cuda_tensor():
    with pytest.raises((RuntimeError, ValueError), match=r"no CUDA kernels\. Reinstall tightbit"):
        tb.quantize(torch.ones(4, 32, device="cuda"), "int8")


def test_the_wheel_is_small_and_serves_every_python(wheel):
    assert re.fullmatch(r"tightbit-[\d.]+-py3-none-manylinux_[\w.]+\.whl", wheel.name)
    assert wheel.name.split("-")[1] == tb.__version__
    assert wheel.stat().st_size <= 30_000_000


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not re.search(r"\.dist-info/|/$", name)]
    paths = [*PACKAGE.rglob("*"), *PACKAGE.with_name("tightbit_vllm").rglob("*")]
    files = [path for path in paths if path.is_file() and path.suffix != ".pyc"]
    assert sorted(names) == sorted(str(path.relative_to(PACKAGE.parent)) for path in files)


def test_the_wheel_is_stripped_and_runs_outside_the_checkout(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path, "zip")
    assert ".symtab" not in output_of("readelf", "-S", tmp_path / "tightbit" / LIBRARY_PATH.name)
    code = """
import torch, tightbit as tb
w = tb.pack(tb.quantize(torch.ones(8, 64), "mxfp4"))
print(tb.__file__, tb.linear(torch.ones(2, 64), w).unique().item(), sep="\\n")
"""
    assert run_against(tmp_path, code).splitlines() == [f"{tmp_path}/tightbit/__init__.py", "64.0"]


def test_the_sdist_holds_every_source_and_nothing_built(dist):
    (path,) = dist.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    tracked = output_of("git", "ls-files", cwd=ROOT).splitlines()
    assert sorted(set(tracked) - names) == []
    assert [name for name in names if re.search(r"^(build|dist|\.venv)/|\.(so|pyc)$", name)] == []
