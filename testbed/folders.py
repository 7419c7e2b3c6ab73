"""Temporary folders that outlive a test's process, so that others can share what is in them."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from filelock import FileLock


def kept_folder(name):
    folder = Path(tempfile.gettempdir(), f"twinhull-{os.getuid()}", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def kept_checkpoint(recipe, write):
    """Calls `write(folder)` once for each recipe and each state of the cases' code."""
    code = [path.read_text() for path in sorted(Path(__file__).with_name("cases").glob("*.py"))]
    folder = kept_folder(hashlib.sha256(json.dumps([recipe, code]).encode()).hexdigest()[:12])
    with FileLock(f"{folder}.lock"):
        if not (folder / ".complete").exists():
            write(folder)
            (folder / ".complete").touch()
    return folder
