"""Every patch in compat/ still fits the installed vLLM."""

import json

import pytest

from vllm_plugin.compat import Patch, all_patches


@pytest.mark.slow
@pytest.mark.parametrize("patch", all_patches(), ids=lambda patch: patch.target)
def test_target_has_the_expected_signature(patch):
    assert patch.mismatch() is None
    assert patch.reason
    assert patch.removable_when


def shouting_patch(parameters):
    return Patch(
        target="json:detect_encoding",
        parameters=parameters,
        replace=lambda original: lambda b: original(b).upper(),
        reason="A test.",
        removable_when="Never.",
    )


def test_a_changed_target_is_reported_and_left_alone():
    with pytest.raises(RuntimeError, match=r"json:detect_encoding takes \(b\), not \(data\)"):
        shouting_patch(("data",)).apply()
    assert json.detect_encoding(b"{}") == "utf-8"


def test_a_scoped_patch_applies_once_and_is_undone():
    patch = shouting_patch(("b",))
    with patch.applied():
        replacement = json.detect_encoding
        patch.apply()
        assert json.detect_encoding is replacement
        assert json.detect_encoding(b"{}") == "UTF-8"
    assert json.detect_encoding(b"{}") == "utf-8"
