"""The wheels that `make wheels` unpacks beside the environments."""

from pathlib import Path

import pytest

_FOLDER = Path(__file__).parents[2] / ".cache" / "wheels"


def unpacked_wheel(name):
    """The folder of a wheel such as "vllm-0.23.0". Without it, the test is skipped."""
    if not (_FOLDER / name / ".unpacked").exists():
        pytest.skip(f"needs {name}: run `make wheels`")
    return _FOLDER / name
