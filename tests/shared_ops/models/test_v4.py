"""DeepSeek V4's config rules, rope and tensor checks, without an engine."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from transformers import DeepseekV3Config, DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding

from shared_ops.models.families import DEEPSEEK_V4, family_of
from shared_ops.models.v4.checkpoint import CheckedLoad
from shared_ops.models.v4.config import ratios
from shared_ops.models.v4.rope import rope_table
from testbed.cases.deepseek_v4 import CONFIG
from testbed.cases.deepseek_v4_released import RELEASES, released_config
from testbed.cases.deepseek_v4_weights import quantized_config, random_tensors

# vLLM reads the model with the first, and SGLang with the second.
each_class = pytest.mark.parametrize("config_class", [DeepseekV4Config, DeepseekV3Config])
YARN = CONFIG["rope_scaling"]
FP8 = quantized_config(CONFIG, "fp4")["quantization_config"]


def settled(fields, config_class=DeepseekV4Config):
    config = config_class(**deepcopy(fields))
    assert DEEPSEEK_V4.settle(config) == []
    return config


@each_class
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_config_is_served_with_transformers_ropes(release, config_class):
    fields = released_config(release)
    config = settled(fields, config_class)
    assert family_of(config) is DEEPSEEK_V4
    assert ratios(config) == fields["compress_ratios"][:-1]
    assert (config.num_hash_layers, config.swiglu_limit) == (3, 10)
    assert DEEPSEEK_V4.settle(config) == []

    theirs = DeepseekV4RotaryEmbedding(DeepseekV4Config(**released_config(release)))
    for compressed, kind in ((False, "main"), (True, "compress")):
        expected = torch.cat(theirs(torch.zeros(()), torch.arange(5000)[None], kind), -1)[0]
        torch.testing.assert_close(
            rope_table(config, compressed, 5000), expected, atol=1e-6, rtol=0
        )


@each_class
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("head_dim", 256),
        ("sliding_window", 129),
        ("hc_mult", 2),
        ("scoring_func", "sigmoid"),
        ("norm_topk_prob", False),
        ("n_shared_experts", 2),
        ("tie_word_embeddings", True),
        ("vision_n_layers", 2),
        ("engram_layer_ids", [1]),
        ("compress_rates", {"compressed_sparse_attention": 2}),
        ("mlp_layer_types", ["moe", "hash_moe", "moe", "moe"]),
        ("o_groups", 3),
        ("index_topk", 0),
        ("num_experts_per_tok", 9),
        ("swiglu_limit", 0.0),
        ("rope_scaling", YARN | {"attention_factor": 1.3}),
        ("rope_scaling", {"type": "linear", "factor": 2.0}),
        ("quantization_config", FP8 | {"weight_block_size": [32, 32]}),
        ("quantization_config", FP8 | {"moe_quant_algo": "NVFP4"}),
    ],
)
def test_a_field_that_is_not_honoured_is_named(config_class, field, value):
    faults = DEEPSEEK_V4.settle(config_class(**deepcopy(CONFIG | {field: value})))
    assert field in faults[0]


def test_an_override_of_a_released_field_wins_over_what_transformers_made_of_it():
    changes = {"compress_ratios": [4, 0, 0, 128], "num_hash_layers": 1, "compress_rope_theta": 500}
    config = DeepseekV4Config(**deepcopy(CONFIG))
    config.update(changes)
    assert DEEPSEEK_V4.settle(config, overridden=changes) == []
    assert (ratios(config), config.num_hash_layers) == ([4, 0, 0, 128], 1)
    expected = rope_table(settled(CONFIG | changes), True, 9)
    assert torch.equal(rope_table(config, True, 9), expected)


@cache
def tensors(experts):
    return random_tensors(CONFIG, experts)


def load(stored, experts, layers=range(4)):
    return dict(CheckedLoad(settled(CONFIG), layers, experts)(stored.items()))


@pytest.mark.parametrize("experts", ["fp4", "fp8"])
def test_wo_a_is_dequantised_in_either_order_and_taken_as_it_is_in_16_bits(experts):
    name = "layers.1.attn.wo_a.weight"
    plain = tensors(None)[name]
    converted = {k: v for k, v in tensors(experts).items() if k != "layers.1.attn.wo_a.scale"}
    for stored in (
        tensors(experts),
        dict(reversed(tensors(experts).items())),
        converted | {name: plain},
    ):
        loaded = load(stored, experts)
        assert torch.equal(loaded[name].float(), plain.float())
        assert not any("wo_a.scale" in name or name.startswith("mtp") for name in loaded)


@pytest.mark.parametrize(
    "missing",
    [
        "head.weight",
        "hc_head_scale",
        "layers.0.attn.attn_sink",
        "layers.0.attn.wo_a.scale",
        "layers.1.attn.indexer.compressor.ape",
        "layers.1.attn.indexer.wq_b.scale",
        "layers.2.ffn.gate.tid2eid",
        "layers.3.ffn.experts.7.w3.scale",
    ],
)
def test_a_missing_tensor_is_named(missing):
    stored = {name: tensor for name, tensor in tensors("fp4").items() if name != missing}
    with pytest.raises(ValueError, match=missing.removesuffix(".scale")):
        load(stored, "fp4")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layers.0.attn.attn_sink", torch.zeros(8), r"has shape \[8\]"),
        ("layers.0.attn.compressor.ape", torch.zeros(4, 1024), "no use for"),
        ("layers.0.attn.wkv.weight", torch.zeros(512, 256), "the config needs torch.float8_e4m3fn"),
        (
            "layers.0.attn.wkv.weight",
            torch.full((512, 256), torch.nan).to(torch.float8_e4m3fn),
            "holds NaN",
        ),
        ("layers.0.ffn.gate.tid2eid", torch.full((256, 2), 8), "experts outside 0 to 7"),
        ("layers.0.ffn.experts.0.w1.scale", torch.ones(2, 2), "expert_dtype='fp4' needs"),
    ],
)
def test_a_wrong_tensor_is_named(name, tensor, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # Hopper lets NaN weights load
    with pytest.raises(ValueError, match=message) as refusal:
        load(tensors("fp4") | {name: tensor}, "fp4")
    assert name in str(refusal.value)


def test_a_stage_gets_and_needs_only_its_own_tensors():
    first, last = (load(tensors(None), None, layers) for layers in (range(1), range(1, 4)))
    assert first.keys() ^ last.keys() == load(tensors(None), None).keys()
    assert "embed.weight" in first
    assert "hc_head_fn" in last
    assert load(last, None, range(1, 4)).keys() == last.keys()
