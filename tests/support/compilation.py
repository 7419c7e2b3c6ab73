"""Showing that warm kernels stay warm."""

from unittest.mock import patch

import triton


def _refuse(**details):
    raise AssertionError(f"a later call compiled {details['repr']}")


def nothing_compiles():
    """A context in which Triton raises instead of compiling a kernel, or loading one from disk."""
    return patch.object(triton.knobs.runtime, "jit_cache_hook", _refuse)
