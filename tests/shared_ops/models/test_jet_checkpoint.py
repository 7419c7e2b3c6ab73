"""The loader's checks, on a model that holds one Jet layer as a pipeline stage would."""

import pytest
import torch
from torch import nn

from shared_ops import JetNemotronConfig
from shared_ops.models.checkpoint import EMBEDDING, HEAD
from shared_ops.models.jet.checkpoint import CheckpointLoader
from shared_ops.models.jet.shapes import checkpoint_shapes
from testbed.cases.jet_nemotron import config_dict, tiny_tensors
from tests.shared_ops.models.jet_stand_ins import mixer_of

CONFIG = JetNemotronConfig(**config_dict())
HELD, ELSEWHERE = (f"model.layers.{layer}.self_attn.q_proj.weight" for layer in (0, 2))


def load(tensors, **options):
    """Returns the model, the names that were filled, and a function that updates it."""
    layer = nn.ModuleDict({"self_attn": mixer_of(CONFIG)})
    embedding, head = (nn.Embedding(CONFIG.vocab_size, CONFIG.hidden_size) for _ in range(2))
    head.weight = embedding.weight
    decoder = nn.ModuleDict({"embed_tokens": embedding, "layers": nn.ModuleList([layer])})
    model = nn.ModuleDict({"model": decoder, "lm_head": head})
    loader = CheckpointLoader(CONFIG, **options)
    filled = loader.load(model, tensors.items())
    return model, filled, lambda update: loader.load(model, update.items())


def test_the_expected_shapes_are_the_checkpoints():
    assert checkpoint_shapes(CONFIG) == {name: x.shape for name, x in tiny_tensors().items()}


def test_a_stage_needs_only_its_own_tensors():
    tensors = tiny_tensors()
    del tensors[ELSEWHERE]
    model, filled, _ = load(tensors)
    assert filled == dict(model.named_parameters(remove_duplicate=False)).keys()


def test_one_missing_part_of_a_fused_weight_is_named():
    tensors = tiny_tensors()
    del tensors[HELD]
    with pytest.raises(ValueError, match=f"lacks {HELD}$"):
        load(tensors)
    *_, update = load(tiny_tensors())
    assert update(tensors)


@pytest.mark.parametrize("names", [(EMBEDDING,), (HEAD,), (EMBEDDING, HEAD), (HEAD, EMBEDDING)])
def test_either_name_fills_a_tied_head(names):
    tensors = tiny_tensors()
    table = tensors.pop(EMBEDDING)
    model, *_ = load(tensors | dict.fromkeys(names, table))
    assert model.get_parameter(HEAD) is model.get_parameter(EMBEDDING)
    assert torch.equal(model.get_parameter(HEAD), table.float())


def test_a_tied_model_needs_one_of_the_two():
    with pytest.raises(ValueError, match=f"lacks {EMBEDDING}$"):
        load({name: tensor for name, tensor in tiny_tensors().items() if name != EMBEDDING})


@pytest.mark.parametrize("names", [(EMBEDDING, HEAD), (HEAD, EMBEDDING)])
def test_a_head_that_differs_unties_at_the_start_and_is_refused_later(names):
    tables = {name: torch.randn(CONFIG.vocab_size, CONFIG.hidden_size) for name in names}
    model, _, update = load(tables | tiny_tensors() | tables)
    update({HEAD: tables[HEAD]})
    for name, table in tables.items():
        assert torch.equal(model.get_parameter(name), table)
    *_, update = load(tiny_tensors())
    with pytest.raises(ValueError, match=f"{HEAD} differs"):
        update(tables)


def test_quantized_weights_take_no_update():
    *_, update = load(tiny_tensors(), quantized=True)
    with pytest.raises(ValueError, match="cannot be updated once quantized"):
        update({HELD: tiny_tensors()[HELD]})


def test_a_misshapen_tensor_is_named():
    with pytest.raises(ValueError, match=rf"{HELD} has shape \[192, 128\].*\[96, 128\]"):
        load(tiny_tensors() | {HELD: torch.zeros(192, 128)})


def test_an_unknown_tensor_is_named():
    with pytest.raises(ValueError, match=f"no use for: {HELD}_scale"):
        load(tiny_tensors() | {f"{HELD}_scale": torch.ones(1)})
