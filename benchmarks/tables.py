"""Results as Markdown. A section holds the whole layers, or one GPU's kernels."""

import statistics
from collections.abc import Iterable
from typing import Any, TypedDict

from benchmarks.harness import OURS, SUITES, Timing

LAYERS = "layers"


class Section(TypedDict):
    setup: str
    tables: dict[str, Any]  # each suite's `Timing`s as dicts, or each model's figures


def markdown(name: str, section: Section) -> str:
    tables = section["tables"]
    if name == LAYERS:
        parts = [_layer_table(tables)]
    else:
        parts = [_suite(suite, timings_of(tables[suite])) for suite in SUITES if tables.get(suite)]
    return "\n".join([f"{section['setup']}.\n", *parts])


def timings_of(rows: list[dict[str, Any]]) -> list[Timing]:
    return [Timing(**row) for row in rows]


def speedups(timings: list[Timing]) -> list[float]:
    """Over the fastest rival, for each row that has one. Our own other kernels are none."""
    rivals = (
        [us / timing.ours_us for name, us in timing.rivals_us.items() if not name.startswith(OURS)]
        for timing in timings
    )
    return [min(ratios) for ratios in rivals if ratios]


def _is_loss(ratio: float) -> bool:
    return round(ratio, 2) < 1


def _beside(theirs: float | None, ours: float) -> str:
    if theirs is None:
        return ""
    ratio = f"{theirs / ours:.2f}×"
    return f"{theirs:.1f} ({f'**{ratio}**' if _is_loss(theirs / ours) else ratio})"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = header, ["---", *["--:"] * (len(header) - 1)], *rows
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _layer_table(models: dict[str, dict[str, dict[str, float]]]) -> str:
    rows = {f"{model}: {work}": row for model in models for work, row in models[model].items()}
    rivals = list(dict.fromkeys(name for row in rows.values() for name in row if name != OURS))
    cells = (
        [work, f"{row[OURS]:.1f}", *(_beside(row.get(name), row[OURS]) for name in rivals)]
        for work, row in rows.items()
    )
    skipped = "" if rivals else "\nSkipped vLLM's own backend: it does not run on this GPU.\n"
    return _table(["Work", OURS, *rivals], cells) + skipped


def _suite(suite: str, timings: list[Timing]) -> str:
    rivals = list(dict.fromkeys(name for timing in timings for name in timing.rivals_us))
    cells = (
        [
            timing.name,
            f"{timing.ours_us:.1f}",
            *(_beside(timing.rivals_us.get(name), timing.ours_us) for name in rivals),
            f"{timing.floor_us / timing.ours_us:.0%}",
            f"{timing.host_us:.0f}",
            f"{timing.extra_mb:.0f}",
        ]
        for timing in timings
    )
    table = _table(["Work", OURS, *rivals, "Share of the limit", "Host", "MB"], cells)
    skipped = dict.fromkeys(item for timing in timings for item in timing.skipped.items())
    notes = "".join(f"- Skipped {name}: {reason}\n" for name, reason in skipped)
    body = "\n".join(filter(None, (table, notes)))
    return (
        f"<details><summary>{SUITES[suite]}: {_verdict(timings)}</summary>\n\n{body}\n</details>\n"
    )


def _verdict(timings: list[Timing]) -> str:
    if not (ratios := speedups(timings)):
        return "no rival ran"
    spread = f"{min(ratios):.2f}× to {max(ratios):.2f}×, median {statistics.median(ratios):.2f}×"
    return f"{spread}; behind on {sum(map(_is_loss, ratios))} of {len(ratios)} rows"
