"""`twinhull plan`'s output, and what an engine makes of it."""

import gc
import io
import json
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from functools import cache
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch

from shared_ops.runtime.arithmetic import round_up
from testbed.cases import deepseek_v4, glm53, jet_nemotron, sparse_mla
from testbed.loopback import child_environment
from twinhull.main import main
from twinhull.planning.gpus import named_card

GPUS = ("A100-80GB", "L40S", "H200")
_CACHED = type(cache(print))


def plan(model, *flags):
    with redirect_stdout(io.StringIO()) as output:
        main(["plan", str(model), *map(str, flags), "--json"])
    return json.loads(output.getvalue())


def shell_words(command, **variables):
    """The arguments that a shell would start the command with."""
    script = f"printf '%s\\0' {command}"
    variables = {"HEAD_NODE": "127.0.0.1"} | variables
    words = subprocess.check_output(["/bin/sh", "-c", script], env=variables, text=True)
    return words.split("\0")[:-1]


def tiny_checkpoint(family):
    if family in sparse_mla.FAMILIES:
        return sparse_mla.checkpoint(family)
    cases = {"deepseek_v4": deepseek_v4, "glm5_next": glm53}
    return cases[family].checkpoint() if family in cases else jet_nemotron.TINY


def tiny_layout(family, engine, tp, pp, kv_format, cp=1):
    flags = ("--engine", engine, "--gpu", "H200", "--gpus", tp * pp, "--context", 512)
    layouts = plan(tiny_checkpoint(family), *flags)["layouts"]
    return next(x for x in layouts if (x["tp"], x["cp"], x["kv_format"]) == (tp, cp, kv_format))


def weight_bytes(model):
    """Of the parameters, and of the matrices that an engine derives from them for MLA."""
    derived = (
        getattr(module, name, None)
        for module in model.modules()
        for name in ("W_UK_T", "W_UV", "w_kc", "w_vc")
    )
    tensors = chain(model.parameters(), (x for x in derived if x is not None))
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


def assert_allocated_as_planned(layout, ranks):
    """`ranks` holds each rank's weight bytes and cache bytes a token, stage by stage."""
    stages = [stage for stage in layout["stages"] for _ in range(layout["tp"])]
    for stage, (weights, a_token) in zip(stages, ranks, strict=True):
        assert abs(stage["weight_bytes"] / weights - 1) < 0.02, (stage, weights)
        assert stage["cache_bytes_per_token"] == a_token, (stage, a_token)


def released_folders(root):
    """A folder for each released config, with a name that a shell must not split."""
    sparse = sorted(jet_nemotron.DATA.parent.glob("*/[DG]*.json"))
    for file in (*sparse, jet_nemotron.DATA / "config-2B.json"):
        (folder := Path(root, f"a model's {file.stem}")).mkdir()
        shutil.copy(file, folder / "config.json")
        yield folder


def planned_commands(folders, engine, gpu):
    """Each (layout, node, words) on the fewest whole nodes that fit."""
    for folder in folders:
        flags = ("--engine", engine, "--gpu", gpu)
        report = plan(folder, *flags, "--gpus", 8)
        if fewest := report.get("fewest_gpus"):
            report = plan(folder, *flags, "--gpus", round_up(fewest, 8))
        assert report["layouts"], (folder, report)
        for layout in report["layouts"]:
            for node, command in enumerate(layout["commands"]):
                yield layout | {"context": report["context"]}, node, shell_words(command)


def check_on_each_gpu(engine, check, arguments):
    """Calls `check(card, layout, node, words)` for every command, with that card mocked.

    `arguments` are the cards' names with commas between them, then the models' folders.
    """
    gpus, *folders = arguments
    planned = {gpu: list(planned_commands(folders, engine, gpu)) for gpu in gpus.split(",")}
    for gpu, commands in planned.items():
        for cached in gc.get_objects():  # the engines remember the last card in many places
            if type(cached) is _CACHED and cached.__module__.startswith(engine):
                cached.cache_clear()
        with mocked_cuda(gpu):
            for layout, node, words in commands:
                print(gpu, *words, file=sys.stderr, flush=True)
                check(named_card(gpu, None), layout, node, words)


def assert_engine_accepts_released_models(engine, root):
    module = f"tests.{engine}_plugin.planned_on_cuda"
    command = [sys.executable, "-m", module, ",".join(GPUS), *released_folders(root)]
    run = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-5000:]
    assert f"H200 {engine} serve" in run.stderr


def mocked_cuda(gpu):
    """While it is entered, torch claims a node of such cards. Nothing can run on them."""
    card = named_card(gpu, None)
    major, minor = divmod(card.arch, 10)
    properties = SimpleNamespace(
        name=f"NVIDIA {card.name}",
        major=major,
        minor=minor,
        total_memory=card.memory,
        multi_processor_count=108,
        shared_memory_per_block_optin=101_376,
    )
    answers = {
        "is_available": True,
        "device_count": 8,
        "_device_count_nvml": 8,
        "current_device": 0,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (card.memory, card.memory),
    }
    return patch.multiple(torch.cuda, **{k: Mock(return_value=v) for k, v in answers.items()})
