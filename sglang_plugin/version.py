"""The SGLang releases that the hooks were written for."""

from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

SUPPORTED = ">=1.0.1,<1.1"


def sglang_version() -> str | None:
    for distribution in ("sglang", "sglang-cpu"):
        try:
            return version(distribution)
        except PackageNotFoundError:
            continue
    return None


def version_refusal() -> str | None:
    """Why the installed SGLang is not supported, or None if it is."""
    found = sglang_version()
    if found is None:
        return "SGLang is not installed"
    try:
        supported = Version(found).base_version in SpecifierSet(SUPPORTED)
    except InvalidVersion:
        supported = False
    return None if supported else f"it needs SGLang {SUPPORTED}, and {found} is installed"
