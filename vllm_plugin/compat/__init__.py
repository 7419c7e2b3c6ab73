"""Every change that twinhull makes to vLLM's own code.

Each module here lists its changes in `PATCHES` and imports no engine code at import time.
"""

import pkgutil
from importlib import import_module

from vllm_plugin.compat.patch import Patch

__all__ = ["Patch", "all_patches"]


def all_patches() -> list[Patch]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "patch")
    return [patch for name in names for patch in import_module(f"{__name__}.{name}").PATCHES]
