"""`tightbit check`: tests this machine's kernels, and writes a report for a bug tracker."""

import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import torch
import typer

import tightbit
from tightbit._native.targets import DeviceInfo
from tightbit.cli._check import speed
from tightbit.cli._check.cases import Case, cases
from tightbit.cli._machine import describe
from tightbit.cli._options import JsonOption, missing_gpu_reason, select_device, usable_devices
from tightbit.cli._terminal import first_line, microseconds, plain, progress, show_json

_CAPS = ("TIGHTBIT_CPU_ISA", "TIGHTBIT_CUDA_ARCH", "TIGHTBIT_BATCH_INVARIANT")
_MOST_FAILURES_SHOWN = 20


def check(
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. By default, all.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Test every kernel that this machine would use, and time a few beside torch."""
    usable = usable_devices()
    reports = [_check(each) for each in (usable if device is None else [select_device(device)])]
    facts = {
        "passed": not any(report["failures"] for report in reports),
        "tightbit": tightbit.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": platform.platform(),
        "variables": {name: os.environ[name] for name in _CAPS if name in os.environ},
        "no_gpu": missing_gpu_reason() if len(usable) == 1 else None,
        "devices": reports,
    }
    if as_json:
        show_json(facts)
    else:
        print("\n".join(map(plain, _markdown(facts))))
    if not facts["passed"]:
        raise typer.Exit(1)


def _check(info: DeviceInfo) -> dict[str, Any]:
    device = torch.device(select_device(info.device).device)
    report: dict[str, Any] = vars(describe(info)) | {"kernels": {}, "failures": [], "timings": []}
    try:
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            report |= {"capability": f"{gpu.major}.{gpu.minor}"}
        listed = list(cases(device))
        with progress(len(listed) + 1) as advance, torch.no_grad():
            for case in listed:
                advance(f"{info.device}, {case.name}")
                _run(case, report)
            advance(f"{info.device}, timing")
            if not report["failures"]:
                report["timings"] = [each._asdict() for each in speed.timings(device)]
    except RuntimeError as error:
        report["failures"].append({"case": "timing", "what": first_line(error)})
    return report


def _run(case: Case, report: dict[str, Any]) -> None:
    try:
        for kernel, error, limit, configuration in case.run():
            row = report["kernels"].setdefault(kernel, {"runs": 0, "wrong": 0, "worst": 0.0})
            row["runs"] += 1
            row["worst"] = max(row["worst"], error / limit if 0 < error <= limit else 0.0)
            if error > limit:
                row["wrong"] += 1
                name = f"{kernel} ({configuration})" if configuration else kernel
                what = f"{name} has an error of {error:.2g}, over {limit:.2g}"
                report["failures"].append({"case": case.name, "what": what})
    except (RuntimeError, ValueError) as error:
        report["failures"].append({"case": case.name, "what": first_line(error)})


def _markdown(facts: dict[str, Any]) -> Iterator[str]:
    yield f"# tightbit check: {'passed' if facts['passed'] else 'FAILED'}"
    yield ""
    yield "tightbit {tightbit}, torch {torch}, Python {python}, {system}".format(**facts)
    yield from (f"{name}={value}" for name, value in facts["variables"].items())
    if facts["no_gpu"]:
        yield f"No GPU: {facts['no_gpu']}."
    for report in facts["devices"]:
        detail = f"threads: {report['threads']}"
        if report["threads"] is None:
            detail = f"compute capability {report.get('capability')}"
        yield from ("", f"## {report['device']}: {report['name']} ({report['target']}, {detail})")
        if failures := report["failures"]:
            yield from ("", f"Failures: {len(failures)}", "")
            yield from (f"- {f['case']}: {f['what']}" for f in failures[:_MOST_FAILURES_SHOWN])
        kernels = sorted(report["kernels"].items())
        yield from _table(
            ("Kernel", "Runs", "Wrong", "Nearest to its limit"),
            ((name, row["runs"], row["wrong"], f"{row['worst']:.0%}") for name, row in kernels),
        )
        if report["timings"]:
            yield from _timings(torch.device(report["device"]).type, report["timings"])


def _timings(kind: str, timings: Iterable[dict[str, Any]]) -> Iterator[str]:
    width, dtype = speed.WIDTHS[kind], str(speed.DTYPES[kind]).removeprefix("torch.")
    rows = (
        (
            *(each[key] for key in ("format", "tokens", "kernel")),
            microseconds(each["seconds"]),
            f"{each['torch_seconds'] / each['seconds']:.2f}x",
        )
        for each in timings
    )
    return _table((f"{width}x{width}", "M", "Kernel", "Microseconds", f"Over {dtype}"), rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield ""
    for row in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(map(str, row))} |"
