"""GLM-5.3-Flash's config rules and tensor checks, and what its test checkpoint can show."""

import pytest
import torch
from transformers import Glm5NextConfig

from shared_ops.models.families import GLM_53_FLASH, family_of
from shared_ops.models.glm53.checkpoint import CheckedGlm53Load
from shared_ops.models.glm53.tensors import text_shapes, tower_shapes
from testbed import logprobs
from testbed.cases import glm53
from testbed.cases import glm53_reference as reference
from testbed.cases.sparse_mla import VOCAB_SIZE

LAYERS = "model.language_model.layers"


def config_with(**changes):
    return Glm5NextConfig(**glm53.whole_config(glm53.TEXT_CONFIG | changes))


def settled():
    config = config_with()
    assert GLM_53_FLASH.settle(config) == []
    return config


def test_the_released_shapes_are_served():
    config = Glm5NextConfig(text_config={"index_kpool": 4}, architectures=["Other"])
    assert family_of(config) is None
    assert family_of(config_with()) is GLM_53_FLASH
    assert GLM_53_FLASH.settle(config) == []
    text = config.text_config
    assert (text.mhc, text.mla_use_nope, text.first_k_dense_replace) == (True, True, 3)
    assert text.linear_attn_config["full_attn_layers"] == list(range(3, 45, 4))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("index_kpool", 16),
        ("index_kpool_always_select_tail", False),
        ("indexer_types", ["full", "full", "full", "shared"]),
        ("layer_types", ["linear_attention"] * 4),
        ("mlp_layer_types", ["sparse", "dense", "sparse", "sparse"]),
        ("linear_lower_bound", -8.0),
        ("linear_head_dim", 64),
        ("hc_mult", 2),
        ("mhc", False),
        ("scoring_func", "softmax"),
        ("attention_bias", True),
        ("sliding_window", 128),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(field, value):
    (fault,) = GLM_53_FLASH.settle(config_with(**{field: value}))
    assert fault.startswith(field)


def test_faults_outside_the_language_model_are_named():
    config = config_with()
    config.vision_config.hidden_act = "gelu"
    faults = GLM_53_FLASH.settle(config, {"index_topk", "dtype"})
    assert [fault.split()[0] for fault in faults] == [
        "index_topk",
        "vision_config.hidden_act='gelu'",
    ]


def test_the_tensors_are_those_that_transformers_saves():
    config = settled()
    ours = text_shapes(config.text_config) | tower_shapes(config.vision_config)
    assert ours == glm53.released_shapes(glm53.whole_config())


def load(changes, layers=range(4), has_tower=True):
    shapes = glm53.released_shapes(glm53.whole_config()) | changes
    check = CheckedGlm53Load(
        torch.nn.Module(), settled(), layers, has_tower=has_tower, quantized=False
    )
    tensors = ((name, torch.empty(shape, device="meta")) for name, shape in shapes.items() if shape)
    return {name for name, _ in check(tensors)}


@pytest.mark.parametrize(
    ("name", "shape", "complaint"),
    [
        (f"{LAYERS}.1.self_attn.indexer.index_kpool_compress_ape", None, "lacks"),
        (f"{LAYERS}.2.self_attn.k_conv1d.weight", None, "lacks"),
        ("model.visual.downsample.bias", None, "lacks"),
        (f"{LAYERS}.0.hc_attn_scale", (1,), "has shape"),
        ("model.language_model.hc_head_fn", (4, 1024), "no use for"),
    ],
)
def test_a_wrong_tensor_is_named(name, shape, complaint):
    with pytest.raises(ValueError, match=complaint) as error:
        load({name: shape})
    assert name in str(error.value)


def test_what_a_rank_does_not_run_may_be_absent_or_present():
    draft = f"{LAYERS}.4.eh_proj.weight"
    changes = {
        draft: (256, 512),
        f"{LAYERS}.0.hc_ffn_fn": None,
        "model.visual.downsample.bias": None,
    }
    names = load(changes, range(2, 4), has_tower=False)
    assert draft not in names
    assert not any("visual" in name for name in names)


@pytest.mark.parametrize("part", reference.PARTS)
def test_an_engine_that_dropped_a_part_would_fail(part):
    """By fifty times the engine tests' tolerance, at the tokens that they score."""
    (tokens,) = logprobs.random_prompts([120], VOCAB_SIZE)
    models = reference.model(), reference.without(part)
    exact, wrong = (logprobs.reference_logprobs(model, tokens) for model in models)
    assert (exact - wrong)[:-1].gather(1, torch.tensor(tokens[1:])[:, None]).abs().max() > 0.05
