"""`twinhull plan`: the layouts in which a model fits some GPUs, and the command for each."""

from argparse import Namespace
from bisect import bisect_left
from typing import Any

from shared_ops.models.families import FAMILIES, family_of
from shared_ops.runtime.host import Problem
from twinhull.model_config import build_config, context_limit, settle
from twinhull.planning import commands
from twinhull.planning.gpus import OLDEST_ARCH, Card, local_cards, named_card
from twinhull.planning.layouts import MOST_GPUS, Layout, Planner, reserved_bytes
from twinhull.tables import print_problems, print_table, readable_bytes

_GPUS_PER_NODE = 8


def collect(args: Namespace) -> dict[str, Any]:
    model = _served_model(args)
    limit = context_limit(model.text_config)
    if (context := args.context or limit) > limit:
        raise ValueError(f"--context {context} is past the model's limit of {limit:,} tokens")
    card, gpus, per_node = _cluster(args)
    planner = Planner(model, args.engine, card, per_node)
    report = {
        "family": model.family.name,
        "weight_format": str(planner.weights.format),
        "engine": args.engine,
        "gpu": card.name,
        "arch": card.arch,
        "gpu_memory_bytes": card.memory,
        "gpus": gpus,
        "context": context,
        "layouts": [],
        "problems": [],
    }
    if card.arch < OLDEST_ARCH:
        problem = Problem(f"twinhull's kernels need sm{OLDEST_ARCH} or newer", "Use a newer GPU")
        return report | {"problems": [problem._asdict()]}
    # Some counts, such as 7, suit no layout or only a lopsided one: then GPUs are left over.
    counts = range(gpus, 0, -1)
    if not (layouts := next(filter(None, (planner.fitting(n, context) for n in counts)), None)):
        return report | _what_would_fit(planner, gpus, context)
    return report | {
        "layouts": [_describe(planner, layout, args.file.source, context) for layout in layouts]
    }


def show(report: dict[str, Any]) -> None:
    title = (
        "{family}, {weight_format} weights, in {engine} on {gpus} × {gpu} (sm{arch}, {memory}), "
        "{context:,} tokens a request"
    ).format(memory=readable_bytes(report["gpu_memory_bytes"]), **report)
    if not (layouts := report["layouts"]):
        print(title)
        print_problems(report["problems"])
        return
    columns = ("Layout", "TP", "PP", "CP", "Nodes", "Cache format", "Weights", "Cache", "Requests")
    print_table(title, columns, [_row(*numbered) for numbered in enumerate(layouts, 1)])
    reserved = readable_bytes(layouts[0]["reserved_bytes"])
    print(f"Weights and cache are the fullest GPU's, after {reserved} for activations and graphs.")
    if (used := layouts[0]["tp"] * layouts[0]["pp"]) < report["gpus"]:
        print(f"These use {used} GPUs: no layout of more, up to {report['gpus']}, would serve.")
    for variable, hint in (
        (commands.MODEL, "Set MODEL to the checkpoint's folder or hub name."),
        (
            commands.HEAD_NODE,
            "Run one command on each node, with HEAD_NODE set to node 0's address.",
        ),
    ):
        if variable in layouts[0]["commands"][0]:
            print(hint)
    for number, layout in enumerate(layouts, 1):
        print(f"\n# Layout {number}", *layout["commands"], sep="\n")


def _served_model(args: Namespace) -> Any:
    model = build_config(args.file)
    config = model.text_config
    if model.family is None or (config.architectures and family_of(config) is None):
        served = ", ".join(family.name for family in FAMILIES)
        found = (config.architectures or [config.model_type])[0]
        raise ValueError(
            f"twinhull serves {served}, not {found}; `twinhull state` sizes its caches"
        )
    settle(model, args.file.path)
    return model


def _cluster(args: Namespace) -> tuple[Card, int, int]:
    """The card, how many there are, and how many a node holds."""
    if args.gpu is None and args.gpu_memory is None:
        card, count = local_cards()
        per_node = count
    else:
        card, count = named_card(args.gpu or "GPU", args.gpu_memory), 1
        per_node = _GPUS_PER_NODE
    if (gpus := args.gpus or count) > MOST_GPUS:
        raise ValueError(f"--gpus must be at most {MOST_GPUS}; got {gpus}")
    return card, gpus, args.gpus_per_node or per_node


def _what_would_fit(planner: Planner, gpus: int, context: int) -> dict[str, Any]:
    counts = range(1, gpus + 1)
    shortfall = min(layout.shortfall for n in counts for layout in planner.layouts(n, context))
    more = range(gpus + 1, MOST_GPUS + 1)
    fewest = next((n for n in more if planner.fitting(n, context)), None)

    page = planner.footprint.page
    hopeful = [n for n in reversed(counts) if planner.fitting(n, page)]

    def is_too_long(tokens: int) -> bool:
        return not any(planner.fitting(n, tokens) for n in hopeful)

    longest = page * bisect_left(range(page, context, page), True, key=is_too_long)
    remedies = [f"{fewest} such GPUs, the fewest that would do" if fewest else "larger GPUs"]
    remedies += [f"--context {longest}"] if longest else []
    problem = Problem(
        f"nothing fits: the closest layout lacks {readable_bytes(shortfall)} on its fullest GPU",
        f"Use {', or '.join(remedies)}",
    )
    return {
        "shortfall_bytes": shortfall,
        "fewest_gpus": fewest,
        "longest_context": longest or None,
        "problems": [problem._asdict()],
    }


def _describe(planner: Planner, layout: Layout, source: str | None, context: int) -> dict[str, Any]:
    fullest = max(layout.stages, key=lambda stage: stage.weight_bytes)
    return {
        "tp": layout.tp,
        "pp": layout.pp,
        "cp": layout.cp,
        "nodes": layout.nodes,
        "kv_format": layout.cache.format.name,
        "weight_bytes": fullest.weight_bytes,
        "cache_bytes": fullest.cache_bytes,
        "reserved_bytes": reserved_bytes(planner.card, layout.tp * layout.pp),
        "requests_that_fit": layout.requests,
        "stages": [
            {
                "first_layer": stage.layers[0],
                "last_layer": stage.layers[-1],
                "weight_bytes": stage.weight_bytes,
                "cache_bytes": stage.cache_bytes,
                "cache_bytes_per_token": stage.token_bytes,
                "cache_bytes_per_request": stage.request_bytes,
            }
            for stage in layout.stages
        ],
        "commands": commands.commands(planner, layout, source, context),
    }


def _row(number: int, layout: dict[str, Any]) -> tuple[object, ...]:
    return (
        number,
        *(layout[key] for key in ("tp", "pp", "cp", "nodes", "kv_format")),
        *(readable_bytes(layout[key]) for key in ("weight_bytes", "cache_bytes")),
        f"{layout['requests_that_fit']:,}",
    )
