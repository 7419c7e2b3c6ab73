import pytest
import torch

from shared_ops import JetNemotronConfig
from shared_ops.jet import SequenceBatch
from testbed.cases import jet_nemotron
from testbed.cases.jet_formulas import jet_layer, model_logprobs
from testbed.logprobs import assert_matches
from tests.shared_ops.models.jet_stand_ins import load_mixer, mixer_of
from tests.support.tensors import relative_error

CONFIG = JetNemotronConfig(**jet_nemotron.config_dict())
LAYER = "model.layers.0.self_attn"


def test_the_plain_formulas_reproduce_the_authors_results():
    for expected in jet_nemotron.EXPECTED:
        assert_matches(expected, model_logprobs(jet_nemotron.TINY, expected.sequence), 1e-4)


@pytest.mark.parametrize(
    ("backend", "tp_size"), [("reference", 1), ("reference", 2), ("reference", 4), ("triton", 2)]
)
def test_the_ranks_sum_to_the_whole_layer(backend, tp_size, device):
    tensors = jet_nemotron.tiny_tensors()
    x = torch.randn(21, CONFIG.hidden_size)
    shape = CONFIG.cache_params(tp_size).shape
    total = torch.zeros_like(x)
    for rank in range(tp_size):
        mixer = mixer_of(CONFIG, tp_size, rank, backend=backend).to(device)
        load_mixer(mixer, tensors, LAYER)
        pools = [
            torch.full((2, *s), torch.nan, device=device) for s in (*shape.conv, shape.temporal)
        ]
        for start, end in ((0, 2), (2, 20), (20, 21)):
            fields = ([0, end - start], [1], [start > 0])
            batch = SequenceBatch(*(torch.tensor(field, device=device) for field in fields))
            mixer.warm_up(*pools)  # it must leave the states alone
            mixed = mixer.mix(mixer.in_proj(x[start:end].to(device)), *pools, batch)
            total[start:end] += mixer.o_proj(mixed).cpu()
    block = CONFIG.efficient_attention_config["jet"]
    expected = jet_layer(x.double(), lambda name: tensors[f"{LAYER}.{name}"].double(), block)
    assert relative_error(total, expected) < 1e-5


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match=r"jet\.num_heads \(4\) does not divide among 3"):
        mixer_of(CONFIG, tp_size=3)
