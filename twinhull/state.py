"""`twinhull state`: one request's recurrent state and KV cache, and how many requests fit."""

from argparse import Namespace
from typing import Any

import torch

from shared_ops.hybrid import RequestMemory, request_memory
from twinhull.model_config import build_config, check_context, context_limit
from twinhull.tables import print_table, readable_bytes


def collect(args: Namespace) -> dict[str, Any]:
    config = build_config(args.file)
    context = args.context or context_limit(config.text_config)
    check_context(config.text_config, context, args.engine)
    options = {
        "tp_size": args.tp,
        "pp_size": args.pp,
        "dtype": args.dtype and getattr(torch, args.dtype),
        "kv_cache_dtype": args.kv_cache_dtype,
        "engine": args.engine,
    }
    try:
        stages = [request_memory(config, context, pp_rank=i, **options) for i in range(args.pp)]
    except TypeError as error:  # a field of the config
        raise ValueError(f"{args.model}: {error}") from error
    if not (fullest := max(stage.total_bytes for stage in stages)):
        raise ValueError(f"{args.model} has no layer that keeps a cache")
    return {
        "model_type": config.text_config.model_type,
        "engine": args.engine,
        "context": context,
        "tp": args.tp,
        "pp": args.pp,
        "dtypes": {
            "conv": _name(stages[0].state_dtype.conv),
            "temporal": _name(stages[0].state_dtype.temporal),
            "kv": _name(stages[0].kv_dtype),
        },
        "stages": [_describe(stage) for stage in stages],
        "memory_bytes": args.memory,
        "requests_that_fit": args.memory and args.memory // fullest,
    }


def show(report: dict[str, Any]) -> None:
    def size(count: int) -> str:
        return f"{count:,} ({readable_bytes(count)})"

    print_table(
        "{model_type} in {engine}: bytes for one request of {context:,} tokens, on each device "
        "(tp {tp}, pp {pp})".format(**report),
        ("Layers", "With state", "With KV", "State", "KV", "Total"),
        [
            (
                "{first_layer}-{last_layer}".format(**stage),
                stage["state_layers"],
                stage["kv_layers"],
                *(size(stage[f"{part}_bytes"]) for part in ("state", "kv", "total")),
            )
            for stage in report["stages"]
        ],
    )
    print(
        "Convolution state {conv}, temporal state {temporal}, KV {kv}.".format(**report["dtypes"])
    )
    if report["memory_bytes"] is None:
        print("To count the requests that fit, pass --memory: what is left after the weights.")
        return
    memory = readable_bytes(report["memory_bytes"])
    print(f"Requests that fit in {memory} of cache a device: {report['requests_that_fit']:,}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(stage: RequestMemory) -> dict[str, int]:
    return {
        "first_layer": stage.layers[0],
        "last_layer": stage.layers[-1],
        "state_layers": stage.state_layers,
        "kv_layers": stage.kv_layers,
        "state_bytes": stage.state_bytes,
        "kv_bytes": stage.kv_bytes,
        "total_bytes": stage.total_bytes,
    }
