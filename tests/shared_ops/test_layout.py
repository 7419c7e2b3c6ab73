"""Who knows one operator folder knows them all."""

from pathlib import Path

import pytest

import shared_ops

ROOT = Path(shared_ops.__file__).parent
FOLDERS = [path.parent for path in ROOT.glob("*/backends.py")]
FILES = {"__init__", "ops", "call", "backends", "reference", "portable", "tuning"}
GLUON = ("hopper", "ampere")


def test_the_operator_folders_are_found():
    assert {folder.name for folder in FOLDERS} >= {"sparse_mla", "indexer", "encoder", "jet"}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_folder_has_the_usual_files(folder):
    names = {path.stem for path in folder.glob("*.py")}
    gluon = {name for name in GLUON if any(folder.glob(f"kernels/{name}*"))}
    own = {"sharing"} if folder.name == "sparse_mla" else set()  # both of those build on it
    assert {name for name in names if not name.startswith("ascend")} == FILES | gluon | own
    for kernel in folder.glob("kernels/*.py"):
        source = kernel.read_text("utf-8")
        assert "import torch" not in source, f"{kernel.name} holds host code"
        is_portable = not kernel.stem.startswith(GLUON)
        assert not (is_portable and ("extra.cuda" in source or "inline_asm" in source)), kernel.name
