"""Sizes read from a config, against what transformers allocates for a tiny model of each family."""

from math import prod

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shared_ops.hybrid import hybrid_cache_params, request_memory
from testbed.cases.hybrid import FAMILIES, tiny_config

TOKENS = 7
each_family = pytest.mark.parametrize("family", FAMILIES)


def held(layer, kind):
    return [state for state in getattr(layer, kind, {}).values() if state is not None]


@each_family
def test_sizes_equal_what_transformers_allocates(family):
    config = tiny_config(family)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_config(config).eval()
        cache = model(torch.randint(32, (1, TOKENS)), use_cache=True).past_key_values
    params = hybrid_cache_params(config)
    assert params.layers == [
        i for i, layer in enumerate(cache.layers) if held(layer, "conv_states")
    ]
    assert params.is_kda == (family == "kimi_linear")
    state_values = 0
    for layer in (cache.layers[i] for i in params.layers):
        # transformers also keeps the newest input, which the next token never needs.
        windows = sum(conv[..., 1:].numel() for conv in held(layer, "conv_states"))
        states = sum(state.numel() for state in held(layer, "recurrent_states"))
        assert (windows, states) == (prod(*params.shape.conv), prod(params.shape.temporal))
        state_values += windows + states
    attention = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    memory = request_memory(config, TOKENS, dtype=torch.float32)
    assert memory.state_bytes == 4 * state_values
    assert memory.kv_bytes == sum(layer.keys.nbytes + layer.values.nbytes for layer in attention)


@each_family
def test_two_ranks_hold_half_the_state_each(family):
    whole, half = (hybrid_cache_params(tiny_config(family), ranks) for ranks in (1, 2))
    assert whole.mamba_cache_per_req == 2 * half.mamba_cache_per_req


@pytest.mark.parametrize(
    ("family", "field"),
    [
        ("nemotron_h", "mamba_num_heads"),
        ("falcon_h1", "mamba_n_heads"),
        ("qwen3_next", "linear_num_value_heads"),
        ("kimi_linear", "linear_num_heads"),
    ],
)
def test_heads_that_do_not_divide_are_named(family, field):
    with pytest.raises(ValueError, match=rf"{field} \(6\) does not divide among 4"):
        hybrid_cache_params(tiny_config(family), 4)


@pytest.mark.parametrize(("engine", "kept"), [("vllm", 5), ("sglang", 100)])
def test_only_vllm_frees_the_keys_behind_nemotrons_window(engine, kept):
    memory = request_memory(tiny_config("nemotron_h", sliding_window=5), 100, engine=engine)
    assert memory.kv_bytes == kept * 2 * 2 * 10 * 2  # K and V, heads, head size, bytes


def test_a_model_that_is_not_hybrid_is_refused():
    with pytest.raises(ValueError, match=r"model_type must be one of .*got 'llama'"):
        hybrid_cache_params(AutoConfig.for_model("llama"))
