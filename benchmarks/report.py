"""Rewrite the tables and the chart of docs/performance.md from files of results."""

import argparse
import json
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import SUITES
from benchmarks.tables import LAYERS, Section, markdown, speedups, timings_of

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_GENERATED = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end of \2 -->)", re.DOTALL)
_AHEAD, _BEHIND = "#2b6cb0", "#dd6b20"


def chart(sections: dict[str, Section]) -> Figure:
    """A dot for each row that has a rival, on a line for each suite and GPU's code."""
    lines = {
        f"{name}: {title}": ratios
        for name in sorted(sections.keys() - {LAYERS})
        for suite, title in SUITES.items()
        if (ratios := speedups(timings_of(sections[name]["tables"].get(suite, []))))
    }
    figure = Figure(figsize=(8, 1 + 0.25 * len(lines)), layout="constrained")
    panel = figure.subplots()
    for label, ratios in lines.items():
        colors = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
        panel.scatter(ratios, [label] * len(ratios), s=18, c=colors, alpha=0.7, linewidths=0)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}×")
    panel.set_xlabel("twinhull's speed as a multiple of the fastest rival's")
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def write_page(results: list[Path], page: Path) -> None:
    """A later file's tables replace an earlier one's. Sections without results stay as they are."""
    sections: dict[str, Section] = {}
    for file in results:
        for name, section in json.loads(file.read_text()).items():
            sections.setdefault(name, section)["tables"] |= section["tables"]

    picture = page.with_suffix(".svg")
    texts = {
        name: markdown(name, section) for name, section in sections.items() if section["tables"]
    }
    texts["chart"] = f"![Each row's speed as a multiple of its fastest rival's]({picture.name})\n"

    def rewritten(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        return f"{start}{texts[name]}\n{end}" if name in texts else match[0]

    page.write_text(_GENERATED.sub(rewritten, page.read_text()))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "twinhull"}):
        chart(sections).savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="from `python -m benchmarks --json`")
    write_page(parser.parse_args().results, PAGE)
