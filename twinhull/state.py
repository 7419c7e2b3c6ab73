"""`twinhull state`: one request's recurrent state and KV cache, and how many requests fit."""

from argparse import Namespace
from typing import Any

import torch

from shared_ops.hybrid import RequestMemory
from shared_ops.hybrid.engine_dtypes import served_dtype
from twinhull.caches import is_sparse, stage_caches
from twinhull.model_config import build_config, check_context, context_limit, settle
from twinhull.tables import print_table, readable_bytes


def collect(args: Namespace) -> dict[str, Any]:
    model = build_config(args.file)
    config = model.text_config
    if is_sparse(model):
        settle(model, args.file.path)
    context = args.context or context_limit(config)
    check_context(config, context, args.engine)
    dtype = getattr(torch, args.dtype) if args.dtype else served_dtype(model, args.engine)
    try:
        stages = stage_caches(
            model, context, args.engine, args.tp, args.pp, dtype, args.kv_cache_dtype
        )
    except TypeError as error:  # a field of the config
        raise ValueError(f"{args.model}: {error}") from error
    if not (fullest := max(stage.total_bytes for stage in stages)):
        raise ValueError(f"{args.model} has no layer that keeps a cache")
    return {
        "model_type": config.model_type,
        "engine": args.engine,
        "context": context,
        "tp": args.tp,
        "pp": args.pp,
        "dtypes": _dtypes(stages[0]),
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
    if "conv" in (dtypes := report["dtypes"]):
        print("Convolution state {conv}, temporal state {temporal}, KV {kv}.".format(**dtypes))
    else:
        print("KV is latent rows in {kv}, and index keys in fp8.".format(**dtypes))
    if report["memory_bytes"] is None:
        print("To count the requests that fit, pass --memory: what is left after the weights.")
        return
    memory = readable_bytes(report["memory_bytes"])
    print(f"Requests that fit in {memory} of cache a device: {report['requests_that_fit']:,}")


def _dtypes(stage: RequestMemory) -> dict[str, str]:
    dtypes = (vars(stage.state_dtype) if stage.state_dtype else {}) | {"kv": stage.kv_dtype}
    return {part: str(dtype).removeprefix("torch.") for part, dtype in dtypes.items()}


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
