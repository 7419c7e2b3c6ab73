"""The command line. A command's module is imported when it runs, so that `--help` is quick."""

import argparse
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from twinhull import __version__

_BAD_INPUT = 2
_MOST = 10**18


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"twinhull: error: {' '.join(message.split())}\n")


def _within(parse: Callable[[str], int], least: int, wanted: str) -> Callable[[str], int]:
    def argument(text: str) -> int:
        with suppress(ValueError, OverflowError):
            if least <= (value := int(parse(text))) < _MOST:
                return value
        raise argparse.ArgumentTypeError(f"expected {wanted}; got {text!r}")

    return argument


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    return TypeAdapter(ByteSize).validate_python(text)


_count = _within(int, 1, "a whole number from 1")
# The floor catches a size whose unit was left out, or cut off by a decimal comma.
_size = _within(_bytes, 10**6, "a size of 1MB or more, such as 80GiB or 1.5GB")


def _parser() -> _Parser:
    parser = _Parser(prog="twinhull", description="Check an installation, or fit a model to GPUs.")
    parser.add_argument("--version", action="version", version=f"twinhull {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{doctor,plan,state}")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{name}: {summary}.")
        added.add_argument("--json", action="store_true", help="print JSON instead of tables")
        return added

    def sizing_command(name: str, summary: str) -> Callable[..., argparse.Action]:
        add = command(name, summary).add_argument
        add("model", metavar="MODEL", help="a hub name, a folder or a config.json")
        add(
            "--engine",
            type=str.lower,
            choices=("vllm", "sglang"),
            default="vllm",
            help="the engine that serves it (default: vllm)",
        )
        add(
            "--context",
            type=_count,
            metavar="N",
            help="tokens a request (default: the model's limit)",
        )
        return add

    command("doctor", "show what is installed and would run, and check it on this device")

    add = sizing_command("plan", "list the layouts that fit some GPUs, with each one's command")
    add("--gpu", metavar="NAME", help="such as A100-80GB, L40S or H200 (default: this machine's)")
    add("--gpus", type=_count, metavar="N", help="how many (default: 1, or all of this machine's)")
    add("--gpu-memory", type=_size, metavar="SIZE", help="one GPU's memory, for any other card")
    add("--gpus-per-node", type=_count, metavar="N", help="(default: 8, or this machine's count)")

    add = sizing_command("state", "show one request's cache bytes, and how many requests fit")
    add("--tp", type=_count, default=1, metavar="N", help="tensor-parallel ranks (default: 1)")
    add("--pp", type=_count, default=1, metavar="N", help="pipeline stages (default: 1)")
    add(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="count the requests that fit in this much cache a device, after the weights",
    )
    add(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="the dtype it is served in (default: the one that the engine would pick)",
    )
    add(
        "--kv-cache-dtype",
        default="auto",
        metavar="DTYPE",
        help="as the engine spells it, such as fp8_e4m3 (default: auto)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all is well, and 1 if the report lists a problem. Bad input exits with 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        if "model" in args:  # before the command's slow imports, so that a bad file fails at once
            args.file = import_module("twinhull.config_file").read_config(args.model)
        command = import_module(f"twinhull.{args.command}")
    except ValueError as error:
        parser.error(str(error))
    except (ImportError, OSError, RuntimeError) as error:  # torch_npu without CANN, for one
        parser.error(f"a package that twinhull needs cannot be imported: {error}")
    try:
        report = command.collect(args)
    except ValueError as error:
        parser.error(str(error))
    with suppress(BrokenPipeError):  # the reader, such as `head`, has seen enough
        if args.json:
            print(json.dumps(report, indent=2))
        else:
            command.show(report)
    return 1 if report.get("problems") else 0
