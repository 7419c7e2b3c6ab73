"""Each engine's page lists exactly the files that patch it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MACHINERY = {"__init__.py", "patch.py", "hooks.py"}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_table_of_patches_is_complete(engine):
    table = (ROOT / "docs" / f"{engine}.md").read_text("utf-8").partition("## What is patched")[2]
    files = {path.name for path in (ROOT / f"{engine}_plugin" / "compat").glob("*.py")}
    assert set(re.findall(r"`(\w+\.py)`", table)) == files - MACHINERY
