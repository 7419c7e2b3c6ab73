"""Each config field, dropped or changed in turn, is honoured, ignored or refused by name.

An engine sees nothing but the parsed config. That a changed value there reaches the result is
shown in each engine, on `write_unusual`'s checkpoint.
"""

import random

import pytest
from transformers import Gemma2Config, LlamaConfig, Qwen2Config

from shared_ops import JetNemotronConfig
from shared_ops.models.families import JET_NEMOTRON
from testbed.cases.jet_nemotron import FOREIGN_FIELDS, config_dict

USUAL = config_dict()
# What the authors' code computes with, and its value when the config is silent.
AUTHORS_DEFAULTS = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def as_served(fields):
    config = JetNemotronConfig(**fields)
    if faults := JET_NEMOTRON.settle(config):
        raise ValueError(", ".join(faults))
    return config.to_dict() | config.rope_parameters


def refusal_of(fields):
    try:
        as_served(fields)
    except (TypeError, ValueError) as refusal:
        return str(refusal)
    return None


def other_values(value, generator):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        return ["gelu"]
    return [value * generator.randint(2, 4), 0, -1, "many"]


@pytest.mark.parametrize("field", AUTHORS_DEFAULTS)
def test_a_field_of_the_authors_is_honoured_or_named(field):
    dropped = {name: value for name, value in USUAL.items() if name != field}
    changed = (USUAL | {field: value} for value in other_values(USUAL[field], random.Random(field)))
    for fields in (dropped, *changed):
        wanted = fields.get(field, AUTHORS_DEFAULTS[field])
        if refusal := refusal_of(fields):
            assert field in refusal
        else:
            assert as_served(fields)[field] == wanted
            assert wanted is False or wanted == "silu" or wanted > 0


def test_a_field_of_another_model_changes_nothing():
    usual = as_served(USUAL)
    names = {name for other in (LlamaConfig, Qwen2Config, Gemma2Config) for name in vars(other())}
    names = {name for name in names - usual.keys() - {"head_dim"} if not name.startswith("_")}
    assert {"mlp_bias", "sliding_window"} <= names - {"pad_token_id"}
    generator = random.Random(0)
    for name in sorted(names - {"pad_token_id"} | FOREIGN_FIELDS.keys()):
        value = FOREIGN_FIELDS.get(name, generator.choice([True, 3, 0.5]))
        assert as_served(USUAL | {name: value}) == usual, name


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"head_dim": 33}, "head_dim"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling of type 'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": YARN | {"factor": 2.0}}, r"rope_scaling\.factor=2"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
)
def test_what_an_engine_would_compute_differently_is_named(changes, named):
    with pytest.raises(ValueError, match=named):
        as_served(USUAL | changes)


@pytest.mark.parametrize(
    ("scaling", "served"),
    [
        ({"type": "dynamic", "factor": 2.0}, {"rope_type": "default"}),
        (YARN | {"truncate": False, "partial_rotary_factor": 0.5, "mscale": 0}, YARN),
        ({"type": "yarn", "factor": 4.0}, YARN | {"original_max_position_embeddings": 2048}),
    ],
)
def test_rope_scaling_is_read_as_the_authors_transformers_reads_it(scaling, served):
    rope = as_served(USUAL | {"rope_scaling": scaling})["rope_parameters"]
    assert rope == served | {"rope_theta": USUAL["rope_theta"]}


def test_scaled_rope_survives_transformers_own_spelling():
    served = as_served(USUAL | {"rope_scaling": YARN, "rope_theta": 500.0})
    saved = JetNemotronConfig(**USUAL | {"rope_scaling": YARN, "rope_theta": 500.0}).to_dict()
    assert as_served(saved)["rope_parameters"] == served["rope_parameters"]
    assert served["rope_parameters"] == YARN | {"rope_theta": 500.0}
