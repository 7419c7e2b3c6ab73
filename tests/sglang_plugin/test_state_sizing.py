"""twinhull's state sizes against SGLang's own classes, wherever SGLang's are valid."""

from dataclasses import fields
from importlib import import_module
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.configs import mamba_utils as theirs
from sglang.srt.configs.model_config import _get_and_verify_dtype
from sglang.srt.distributed.utils import get_pp_indices

from shared_ops import hybrid as ours
from testbed.cases.hybrid import FAMILIES, STATE_SETTINGS, released_fields, tiny_config

RANKS = st.sampled_from([1, 2, 3, 4, 6, 8])
SIZE = st.integers(1, 300)
COUNT = st.integers(1, 9)
DTYPE = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
CACHE = st.fixed_dictionaries({"layers": st.integers(0, 60), "conv": DTYPE, "temporal": DTYPE})
CONFIG_CLASSES = {
    "nemotron_h": "nemotron_h:NemotronHConfig",
    "falcon_h1": "falcon_h1:FalconH1Config",
    "qwen3_next": "qwen3_next:Qwen3NextConfig",
    "qwen3_5_text": "qwen3_5:Qwen3_5TextConfig",
    "qwen3_5_moe_text": "qwen3_5:Qwen3_5MoeTextConfig",
    "lfm2": "lfm2:Lfm2Config",
    "kimi_linear": "kimi_linear:KimiLinearConfig",
}
many = settings(max_examples=300)


def assert_agree(family, sizes, cache):
    mine, reference = (
        getattr(module, f"{family}CacheParams")(
            shape=getattr(module, f"{family}StateShape").create(**sizes),
            layers=list(range(cache["layers"])),
            dtype=module.Mamba2StateDType(conv=cache["conv"], temporal=cache["temporal"]),
        )
        for module in (ours, theirs)
    )
    for field in fields(mine.shape):
        assert getattr(mine.shape, field.name) == getattr(reference.shape, field.name), field.name
    assert mine.mamba_cache_per_req == reference.mamba_cache_per_req
    assert mine.is_kda == reference.is_kda


@many
@given(RANKS, COUNT, SIZE, SIZE, COUNT, CACHE, st.data())
def test_mamba2(ranks, heads, head_dim, state_size, kernel, cache, data):
    groups = [n for n in range(1, 33) if n % ranks == 0 or ranks % n == 0]
    sizes = {
        "tp_world_size": ranks,
        "intermediate_size": ranks * heads * head_dim,
        "n_groups": data.draw(st.sampled_from(groups)),
        "num_heads": ranks * heads,
        "head_dim": head_dim,
        "state_size": state_size,
        "conv_kernel": kernel,
    }
    assert_agree("Mamba2", sizes, cache)


@many
@given(RANKS, COUNT, SIZE, st.none() | COUNT, st.none() | SIZE, COUNT, st.integers(0, 4), CACHE)
def test_kimi_linear(ranks, heads, head_dim, key_heads, key_dim, kernel, drafts, cache):
    sizes = {
        "tp_world_size": ranks,
        "num_heads": ranks * heads,
        "head_dim": head_dim,
        "num_k_heads": key_heads and ranks * key_heads,
        "head_k_dim": key_dim,
        "conv_kernel_size": kernel,
        "num_spec": drafts,
    }
    assert_agree("KimiLinear", sizes, cache)


@many
@given(st.integers(9, 100), COUNT)
def test_pipeline_stages(layers, stages):
    expected = [range(*get_pp_indices(layers, rank, stages)) for rank in range(stages)]
    assert ours.pipeline_stages(layers, stages, "sglang") == expected


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("changes", "variables"), STATE_SETTINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_state_is_what_its_config_class_asks_for(
    family, changes, variables, ranks, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config_class = resolve_name(f"sglang.srt.configs.{CONFIG_CLASSES[family]}")
    parallel = SimpleNamespace(attn_tp_size=ranks)
    module = import_module(config_class.mamba2_cache_params.fget.__module__)
    monkeypatch.setattr(module, "get_parallel", lambda: parallel, raising=False)
    monkeypatch.setattr(module, "linear_attn_tp_size", lambda: ranks, raising=False)
    config = config_class(**released_fields(family) | changes)
    params = config.mamba2_cache_params

    memory = ours.request_memory(tiny_config(family, **changes), 1, tp_size=ranks, engine="sglang")
    assert memory.state_bytes == params.mamba_cache_per_req
    assert vars(memory.state_dtype) == vars(params.dtype)
    assert memory.kv_dtype == _get_and_verify_dtype(config, "auto")
