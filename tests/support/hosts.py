"""Hosts with something wrong, as a folder for PYTHONPATH."""

import os

_FAILED_DRIVER = """
from pathlib import Path
from shared_ops.runtime import host

host._PCI_DEVICES = Path(__file__).with_name("pci")
"""


def write_files(folder, files):
    """Returns the variable that puts the folder on a child's path."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), *inherited]))}


def pci_device(vendor="0x10de", kind="0x030200"):
    return {"pci/0000:01:00.0/vendor": f"{vendor}\n", "pci/0000:01:00.0/class": f"{kind}\n"}


def failed_driver():
    """The bus lists an NVIDIA card that torch does not find."""
    return pci_device() | {"sitecustomize.py": _FAILED_DRIVER}


def broken_platform_plugin(group):
    return {
        "npu_plugin.py": "raise ImportError('libhccl.so is missing')",
        "npu_plugin-1.dist-info/METADATA": "Name: npu_plugin\nVersion: 1\n",
        "npu_plugin-1.dist-info/entry_points.txt": f"[{group}]\nnpu = npu_plugin:find\n",
    }
