"""Rewrite the tables and the chart of docs/performance.md from a file of timings."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import SUITES, Timing

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_GENERATED = re.compile(r"(?<=<!-- timings -->\n).*(?=<!-- end of timings -->)", re.DOTALL)
_AHEAD, _BEHIND = "#2b6cb0", "#dd6b20"

Suites = dict[str, list[Timing]]


def table(timings: list[Timing]) -> str:
    rivals = list(dict.fromkeys(name for timing in timings for name in timing.rivals_us))
    lines = [
        ["Work", "twinhull", *rivals, "Share of the limit", "Host", "MB"],
        ["---", *["--:"] * (len(rivals) + 4)],
    ]
    for timing in timings:
        times = (timing.rivals_us.get(name) for name in rivals)
        lines.append(
            [
                timing.name,
                f"{timing.ours_us:.1f}",
                *("" if us is None else f"{us:.1f} ({us / timing.ours_us:.2f}×)" for us in times),
                f"{timing.floor_us / timing.ours_us:.0%}",
                f"{timing.host_us:.0f}",
                f"{timing.extra_mb:.0f}",
            ]
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def chart(suites: Suites) -> Figure:
    """Each row's speed as a multiple of its fastest rival's."""
    rows = {suite: [t for t in timings if t.rivals_us] for suite, timings in suites.items()}
    rows = {suite: timings for suite, timings in rows.items() if timings}
    heights = [len(timings) + 1 for timings in rows.values()]
    figure = Figure(figsize=(8, 1 + 0.2 * sum(heights)), layout="constrained")
    panels: Any = figure.subplots(len(rows), sharex=True, squeeze=False, height_ratios=heights)
    for (panel,), (suite, timings) in zip(panels, rows.items(), strict=True):
        ratios = [min(timing.rivals_us.values()) / timing.ours_us for timing in timings]
        bars = panel.barh(
            [timing.name for timing in timings],
            ratios,
            color=[_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios],
        )
        panel.bar_label(bars, fmt="%.2f×", padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(SUITES[suite], loc="left", fontsize=10)
        panel.set_ylim(len(timings) - 0.4, -0.6)
        panel.tick_params(labelsize=7)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("twinhull's speed as a multiple of the fastest rival's", fontsize=9)
    return figure


def write_page(timings_file: Path, page: Path) -> None:
    saved = json.loads(timings_file.read_text())
    suites = {suite: [Timing(**row) for row in rows] for suite, rows in saved["suites"].items()}
    sections = [f"### {SUITES[suite]}\n\n{table(timings)}" for suite, timings in suites.items()]
    generated = "\n".join([f"{saved['setup']}.\n", *sections])
    page.write_text(_GENERATED.sub(lambda _: generated, page.read_text()))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "twinhull"}):
        chart(suites).savefig(page.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("timings", type=Path, help="written by `python -m benchmarks --json`")
    write_page(parser.parse_args().timings, PAGE)
