"""DeepSeek V4's released configs."""

import json
from pathlib import Path

DATA = Path(__file__).parents[1] / "data" / "deepseek_v4"
RELEASES = ("DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "DeepSeek-V4-Flash-FP8")


def released_config(release):
    return json.loads((DATA / f"{release}.json").read_text())
