"""`twinhull doctor`: what is installed, what would run, and whether it computes correctly."""

import os
import platform
from argparse import Namespace
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from shared_ops.runtime.dispatch import Operator, all_operators
from shared_ops.runtime.host import setting_problems
from twinhull.engines import engine_reports
from twinhull.problems import problems_of
from twinhull.self_check import run_checks
from twinhull.tables import print_problems, print_table

_PACKAGES = (
    *("twinhull", "torch", "triton", "transformers"),
    *("vllm", "sglang", "torch_npu", "vllm_ascend"),
)
# Named one by one, because the report gets pasted and the engines' other variables hold keys.
_ENGINE_VARIABLES = ("VLLM_PLUGINS", "SGLANG_PLUGINS", "SGLANG_PLATFORM", "TRITON_INTERPRET")


def collect(args: Namespace) -> dict[str, Any]:
    engines = engine_reports()  # first, while this process holds no device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(accelerator.type, 0) if accelerator else torch.device("cpu")
    dtype = torch.float16 if device.type == "npu" else torch.bfloat16
    can_run = not setting_problems()  # with a bad setting, an operator raises
    operators = all_operators() if can_run else []
    report = {
        "system": f"Python {platform.python_version()} on {platform.platform()}",
        "versions": {package: _version(package) for package in _PACKAGES},
        "devices": _device_names(device.type),
        "settings": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith("TWINHULL_") or name in _ENGINE_VARIABLES
        },
        "engines": engines,
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "operators": [_backends(operator, device, dtype) for operator in operators],
        "self_check": run_checks(device, dtype) if can_run else [],
    }
    return report | {"problems": [problem._asdict() for problem in problems_of(report)]}


def show(report: dict[str, Any]) -> None:
    installed = [(name, found or "not installed") for name, found in report["versions"].items()]
    facts = [*installed, *report["devices"].items(), *report["settings"].items()]
    print_table(report["system"], ("Item", "Found"), facts)
    for engine in report["engines"]:
        print_table(engine["engine"], ("Item", "Status"), _engine_rows(engine))
    if not report["engines"]:
        print("Neither vLLM nor SGLang is installed in this environment.\n")
    if report["self_check"]:
        _show_operators(report)
    if not any(check["checked"] or not check["passed"] for check in report["self_check"]):
        print("Nothing was checked: none of twinhull's kernels runs here with these settings.")
    print_problems(report["problems"])
    if not report["problems"]:
        print("No problems found.")


def _show_operators(report: dict[str, Any]) -> None:
    where = f"on {report['device']} in {report['dtype']}"
    print_table(
        f"Operators {where}",
        ("Operator", "Runs on", "Not used"),
        [
            (row["name"], row["backend"], "\n".join(map(": ".join, row["others"].items())))
            for row in report["operators"]
        ],
    )
    print_table(
        f"Self-check {where}, against the reference on the CPU in float32",
        ("Check", "Result", "Detail"),
        [(check["name"], _verdict(check), check["detail"]) for check in report["self_check"]],
    )


def _verdict(check: dict[str, Any]) -> str:
    if not check["passed"]:
        return "FAILED"
    return "ok" if check["checked"] else "not checked"


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _device_names(kind: str) -> dict[str, str]:
    names = {"cpu": f"{platform.machine()}, {os.cpu_count()} cores"}
    module = torch.get_device_module(kind)
    for index in range(module.device_count() if hasattr(module, "get_device_name") else 0):
        name = module.get_device_name(index)
        if kind == "cuda" and torch.version.cuda:
            name += ", sm{}{}, CUDA {}".format(
                *module.get_device_capability(index), torch.version.cuda
            )
        names[f"{kind}:{index}"] = name
    return names


def _backends(operator: Operator, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    chosen = operator.choose(None, device, dtype).name
    support = operator.support(device, dtype)
    faster = list(support)[: list(support).index(chosen)]

    def why_not(name: str) -> str:
        if not operator.backends[name].automatic(device):
            return "runs here only when named"
        return "TWINHULL_BACKEND rules it out" if name in faster else "slower"

    others = {name: support[name] or why_not(name) for name in support if name != chosen}
    return {"name": operator.name, "backend": chosen, "others": others}


def _engine_rows(engine: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "error" in engine:
        yield "error", engine["error"]
        return
    support = "supported" if engine["supported"] else "not supported"
    yield "version", f"{engine['version']}, {support}"
    yield "platform", f"{engine['platform']} ({engine['platform_reason']})"
    for feature, reason in engine["registrations"].items():
        yield feature, "registered" if reason is None else f"not registered: {reason}"
