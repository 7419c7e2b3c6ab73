"""Lets SGLang be imported on a CUDA machine that has no sgl_kernel.

Its modules import kernels from that package wherever CUDA is present, even on a platform that
never calls them. Remove when SGLang imports them at first use.
"""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

_PACKAGE = "sgl_kernel"


class _Placeholder(ModuleType):
    """Stands for the package, any module in it and any kernel. Only calling it fails."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "is_arch_support_pdl":  # asked while importing
            return lambda: False
        return _Placeholder(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"twinhull: this model or option needs {self.__name__}. "
            "Install sglang-kernel and unset SGLANG_PLATFORM"
        )


class _PlaceholderImporter(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        inside = f"{fullname}.".startswith(f"{_PACKAGE}.")
        return ModuleSpec(fullname, self, is_package=True) if inside else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def tolerate_absent_kernels() -> None:
    if find_spec(_PACKAGE) is None:
        sys.meta_path.append(_PlaceholderImporter())
