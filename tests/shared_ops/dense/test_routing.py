import pytest
import torch

from shared_ops.dense.routing import hash_routing, sqrt_softplus_routing


def test_the_bias_moves_the_choice_but_not_the_weights():
    logits, bias = torch.tensor([[100.0, 400.0, 25.0]]), torch.tensor([0.0, -50.0, 0.0])
    weights, experts = sqrt_softplus_routing(logits, 2, bias, renormalize=False, scale=2)
    assert (weights.tolist(), experts.tolist()) == ([[20.0, 10.0]], [[0, 2]])


def test_scores_that_underflow_give_no_nan():
    weights, _ = sqrt_softplus_routing(torch.full((1, 4), -1e4), 2)
    assert (weights == 0).all()


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (-1, "token_ids must be from 0 to 1"),
        (2, "got 2"),
        (1, "table's experts must be from 0 to 3"),
    ],
)
def test_what_is_outside_a_table_is_refused(token, message):
    with pytest.raises(ValueError, match=message):
        hash_routing(torch.ones(1, 4), torch.tensor([token]), torch.tensor([[0, 1], [2, 4]]))
