"""Real checkpoints as plain folders, downloaded once.

Engines are given the folder, not the hub name: they then start without a network, and behind a
hub mirror that serves single files but no snapshots.
"""

from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, list_repo_files

FOLDER = Path(constants.HF_HOME) / "twinhull"
SUFFIXES = (".json", ".txt", ".jinja", ".safetensors")


def download(name):
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not (folder / ".complete").exists():
            for file in list_repo_files(name):
                if file.endswith(SUFFIXES) and "/" not in file:
                    hf_hub_download(name, file, local_dir=folder)
            (folder / ".complete").touch()
    return folder
