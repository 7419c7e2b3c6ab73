from dataclasses import FrozenInstanceError
from types import SimpleNamespace

import pytest
import torch

from shared_ops import (
    KimiLinearCacheParams,
    KimiLinearStateShape,
    Mamba2CacheParams,
    Mamba2StateShape,
    mamba2_state_dtype,
)
from shared_ops.runtime.log import warn_once

MAMBA = {
    "intermediate_size": 96,
    "num_heads": 12,
    "head_dim": 8,
    "state_size": 16,
    "conv_kernel": 4,
}
SSM, CONV = "SGLANG_MAMBA_SSM_DTYPE", "SGLANG_MAMBA_CONV_DTYPE"


@pytest.fixture(autouse=True)
def _no_dtype_variables(monkeypatch):
    monkeypatch.delenv(SSM, raising=False)
    monkeypatch.delenv(CONV, raising=False)


@pytest.mark.parametrize(
    ("ranks", "groups", "channels", "key_heads"), [(1, 4, 224, 4), (2, 4, 112, 2), (4, 2, 56, 1)]
)
def test_mamba2_groups_are_split_or_replicated(ranks, groups, channels, key_heads):
    shape = Mamba2StateShape.create(tp_world_size=ranks, n_groups=groups, **MAMBA)
    assert (shape.conv, shape.temporal) == ([(channels, 3)], (12 // ranks, 8, 16))
    assert shape.num_k_heads_per_tp == key_heads


@pytest.mark.parametrize(("ranks", "groups"), [(4, 6), (4, 3), (2, 3)])
def test_groups_that_neither_split_nor_replicate_are_refused(ranks, groups):
    with pytest.raises(ValueError, match="n_groups"):
        Mamba2StateShape.create(tp_world_size=ranks, n_groups=groups, **MAMBA)


def test_bytes_per_request():
    mamba = Mamba2CacheParams(shape=Mamba2StateShape.create(1, n_groups=4, **MAMBA), layers=[0, 5])
    assert (mamba.mamba_cache_per_req, mamba.is_kda) == (2 * (224 * 3 * 2 + 1536 * 4), False)
    kimi = KimiLinearCacheParams(shape=KimiLinearStateShape.create(2, 4, 8), layers=[1], dtype=None)
    assert (kimi.shape.conv, kimi.shape.temporal) == ([(3, 48)], (2, 8, 8))
    assert (kimi.mamba_cache_per_req, kimi.is_kda) == (144 * 2 + 128 * 4, True)
    with pytest.raises(FrozenInstanceError):
        kimi.layers = []


@pytest.mark.parametrize(
    ("variable", "nested", "top", "expected"),
    [
        (None, None, None, torch.float32),
        (None, None, "float16", torch.float16),
        (None, "bfloat16", "float16", torch.bfloat16),
        ("float32", "bfloat16", "float16", torch.float32),
        ("fp8", "bfloat16", "float16", torch.bfloat16),
        ("fp8", "half", "float16", torch.float16),
    ],
)
def test_the_first_valid_dtype_wins(variable, nested, top, expected, monkeypatch, caplog):
    warn_once.cache_clear()
    if variable:
        monkeypatch.setenv(SSM, variable)
    config = SimpleNamespace(
        text_config=SimpleNamespace(mamba_ssm_dtype=nested), mamba_ssm_dtype=top
    )
    assert mamba2_state_dtype(config).temporal == expected
    assert (f"ignoring {SSM}='fp8'" in caplog.text) == (variable == "fp8")


def test_the_window_follows_the_model_unless_the_user_chose(monkeypatch):
    assert mamba2_state_dtype().conv == torch.bfloat16
    assert mamba2_state_dtype(model_dtype=torch.float32).conv == torch.float32
    monkeypatch.setenv(CONV, "float16")
    assert mamba2_state_dtype(model_dtype=torch.float32).conv == torch.float16
