"""The command line. A command's module is imported when it runs, so that `--help` is quick."""

import argparse
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from importlib import import_module
from typing import NoReturn

from twinhull import __version__

_BAD_INPUT = 2
_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b", re.IGNORECASE | re.ASCII)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"twinhull: error: {' '.join(message.split())}\n")


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text, re.ASCII) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1; got {text!r}")
    return int(text)


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"expected a size such as 80GiB or 500MB; got {text!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def _parser() -> _Parser:
    parser = _Parser(prog="twinhull", description="Check an installation, or size a hybrid model.")
    parser.add_argument("--version", action="version", version=f"twinhull {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{doctor,state}")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{name}: {summary}.")
        added.add_argument("--json", action="store_true", help="print JSON instead of tables")
        return added

    command("doctor", "show what is installed and would run, and check it on this device")
    add = command("state", "show one request's cache bytes, and how many requests fit").add_argument
    add("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    add("--tp", type=_count, default=1, metavar="N", help="tensor-parallel ranks (default: 1)")
    add("--pp", type=_count, default=1, metavar="N", help="pipeline stages (default: 1)")
    add("--context", type=_count, metavar="N", help="tokens a request (default: the model's limit)")
    add(
        "--memory",
        type=_size,
        default="80GiB",
        metavar="SIZE",
        help="memory left for caches on each device, after the weights (default: 80GiB)",
    )
    add(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="the dtype it is served in (default: float16 if the config says so, else bfloat16)",
    )
    add(
        "--engine",
        choices=("vllm", "sglang"),
        default="vllm",
        help="whose way to split layers unevenly among stages (default: vllm)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all is well, and 1 if `doctor` found a problem. Bad input exits with 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        command = import_module(f"twinhull.{args.command}")
    except (ImportError, OSError, RuntimeError) as error:  # torch_npu without CANN, for one
        parser.error(f"a package that twinhull needs cannot be imported: {error}")
    try:
        report = command.collect(args)
    except ValueError as error:
        parser.error(str(error))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        command.show(report)
    return 1 if report.get("problems") else 0
