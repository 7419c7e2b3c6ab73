"""The loader's checks, on a model that holds one Jet layer as a pipeline stage would."""

import pytest
import torch
from torch import nn

from shared_ops import JetNemotronConfig
from shared_ops.models.jet.checkpoint import checkpoint_shapes, load_checkpoint
from shared_ops.models.jet.mixer import JetMixer
from testbed.cases.jet_nemotron import config_dict, tiny_tensors

CONFIG = JetNemotronConfig(**config_dict())
HELD, ELSEWHERE = (f"model.layers.{layer}.self_attn.q_proj.weight" for layer in (0, 2))


def load(tensors, **options):
    layer = nn.ModuleDict({"self_attn": JetMixer(CONFIG.hidden_size, CONFIG.jet_block)})
    model = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList([layer])})})
    return model, load_checkpoint(model, CONFIG, tensors.items(), **options)


def test_the_expected_shapes_are_the_checkpoints():
    assert checkpoint_shapes(CONFIG) == {name: x.shape for name, x in tiny_tensors().items()}


def test_a_stage_needs_only_its_own_tensors():
    tensors = tiny_tensors()
    del tensors[ELSEWHERE]
    model, loaded = load(tensors)
    assert loaded == dict(model.named_parameters()).keys()


def test_one_missing_part_of_a_fused_weight_is_named():
    tensors = tiny_tensors()
    del tensors[HELD]
    with pytest.raises(ValueError, match=f"lacks {HELD}$"):
        load(tensors)
    assert load(tensors, partial=True)[1]


def test_a_misshapen_tensor_is_named():
    with pytest.raises(ValueError, match=rf"{HELD} has shape \[192, 128\].*\[96, 128\]"):
        load(tiny_tensors() | {HELD: torch.zeros(192, 128)})


def test_an_unknown_tensor_is_named():
    with pytest.raises(ValueError, match=f"no use for: {HELD}_scale"):
        load(tiny_tensors() | {f"{HELD}_scale": torch.ones(1)})
