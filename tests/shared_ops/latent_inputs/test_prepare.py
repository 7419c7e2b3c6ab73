"""The glue between a sparse layer's projections and its attention."""

import pytest
import torch

from shared_ops import prepare_latent_inputs
from tests.shared_ops.latent_inputs.problems import assert_prepares, problem

each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])


@each_backend
@pytest.mark.parametrize(
    ("nope", "pairs", "dtype", "kv_format"),
    [
        (128, 32, torch.bfloat16, "plain"),
        (192, 32, torch.bfloat16, "fp8_ds_mla_pow2"),
        (256, 0, torch.float16, "fp8_nope"),
        (24, 32, torch.float32, "plain"),
    ],
)
def test_it_is_the_product_the_norm_the_rope_and_the_write(
    device, backend, nope, pairs, dtype, kv_format
):
    call = problem(device, 4, 3, nope, pairs, dtype, kv_format)
    call["slots"][1:3] = torch.tensor([-1, 12])  # padding, and past the cache
    assert_prepares(call, backend)


@each_backend
@pytest.mark.parametrize("tokens", [0, 67])
def test_other_batches_and_transposed_weights(device, backend, tokens):
    call = problem(device, tokens)
    call["key_weights"] = call["key_weights"].mT.contiguous().mT
    call["slots"][2:-2] = -1
    assert_prepares(call, backend)


@each_backend
def test_a_position_past_the_tables_is_nan_and_spoils_no_neighbour(device, backend):
    call = problem(device)
    call["positions"][1] = 50
    q = prepare_latent_inputs(**call, backend=backend)
    rows = call["kv"].flatten(0, 1)[call["slots"]]
    assert q.isnan().any(-1).tolist() == [[False] * 2, [True] * 2, [False] * 2]
    assert rows.isnan().any(-1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope": None}, r"key_weights must have shape \[2, 128, latent\]"),
        ({"rows": torch.ones(3, 512)}, "rows must have shape"),
        ({"slots": torch.arange(2)}, "slots must have shape"),
        ({"norm_weight": torch.ones(576)}, "norm_weight must have shape"),
        ({"norm_eps": 0}, "norm_eps must be positive"),
        ({"out": torch.ones(3, 2, 512)}, "out must have shape"),
        ({"key_weights": torch.ones(2, 64, 256), "kv_format": "fp8_nope"}, "holds 512 latent"),
    ],
)
def test_bad_arguments_are_named_before_a_row_is_written(change, message):
    call = problem("cpu") | change
    with pytest.raises(ValueError, match=message):
        prepare_latent_inputs(**call)
    assert not call["kv"].any()
