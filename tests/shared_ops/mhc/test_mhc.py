import pytest
import torch

from shared_ops import mhc_head, mhc_post, mhc_pre
from tests.shared_ops.mhc.problems import arguments, check_head, check_sublayer
from tests.support.tensors import Guarded

each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])
each_shape = pytest.mark.parametrize(
    ("tokens", "count", "hidden", "dtype"),
    [
        (2, 4, 1100, torch.bfloat16),
        (33, 4, 64, torch.float32),
        (3, 3, 50, torch.float16),
        (1, 1, 1, torch.float32),
    ],
)


@each_backend
@each_shape
def test_a_sublayer_against_float64(device, backend, tokens, count, hidden, dtype):
    out = Guarded((tokens, count, hidden), dtype, device, gap=3)
    check_sublayer(arguments(device, tokens, count, hidden, dtype), backend, out.tensor)
    out.assert_intact()


@each_backend
@each_shape
def test_the_head_against_float64(device, backend, tokens, count, hidden, dtype):
    check_head(arguments(device, min(tokens, 3), count, hidden, dtype, head=True), backend)


@each_backend
def test_every_option_counts_and_the_streams_may_be_replaced(device, backend):
    call = arguments(device) | {"norm_eps": 0.3, "eps": 0.05, "iterations": 2}
    check_sublayer(call, backend, out=call["streams"])
    check_sublayer(call | {"norm_weight": None, "iterations": 1}, backend)


@each_backend
def test_a_last_dimension_of_one_is_written_whatever_its_stride(device, backend):
    out = torch.zeros(2, 1, 2, device=device)[..., ::2]
    check_sublayer(arguments(device, 2, 1, 1), backend, out)


@each_backend
def test_an_expanded_embedding_and_narrow_weights(device, backend):
    call = arguments(device, dtype=torch.bfloat16)
    call |= {name: call[name].bfloat16() for name in ("fn", "scale", "base")}
    check_sublayer(call | {"streams": call["streams"][:, :1].expand(-1, 4, -1)}, backend)


def test_a_tokens_result_does_not_depend_on_the_batch(device):
    call = arguments(device, 9, dtype=torch.bfloat16)
    alone = mhc_pre(**call | {"streams": call["streams"][8:]}, backend="triton")
    for one, many in zip(alone, mhc_pre(**call, backend="triton"), strict=True):
        assert torch.equal(one, many[8:])


@each_backend
def test_extremes_stay_with_their_token(device, backend):
    call = arguments(device, 4)
    call["base"][8:] = 300 * torch.eye(4).flatten()
    call["streams"][0], call["streams"][1, 2, 5], call["streams"][2] = 1e30, torch.nan, 0
    for result in mhc_pre(**call, backend=backend):
        assert result[:2].isnan().all()
        assert result[2:].isfinite().all()
    check_sublayer(call | {"streams": call["streams"][2:]}, backend)
    check_sublayer(call | {"streams": call["streams"][:0]}, backend)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"streams": torch.ones(3, 256)}, r"streams must have shape \[tokens, S, hidden\]"),
        ({"streams": torch.ones(3, 0, 64)}, "S and hidden of at least 1"),
        ({"fn": torch.ones(256, 24)}, "fn must have shape"),
        ({"scale": torch.ones(2)}, "scale must have shape"),
        ({"base": torch.ones(24).int()}, "base must be torch.float16"),
        ({"norm_weight": torch.ones(256)}, r"norm_weight must have shape \[64\]"),
        ({"eps": 0.0}, "eps must be positive"),
        ({"norm_eps": None}, "norm_eps must be a number"),
    ],
)
@pytest.mark.parametrize("operator", [mhc_pre, mhc_head])
def test_bad_input(operator, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        operator(**arguments("cpu", head=operator is mhc_head) | change)


def test_bad_input_around_a_sublayer():
    call = arguments("cpu")
    with pytest.raises(ValueError, match="iterations must be at least 1"):
        mhc_pre(**call, iterations=0)
    x, post, comb = mhc_pre(**call)
    with pytest.raises(ValueError, match=r"post must have shape \[3, 4\]"):
        mhc_post(x, call["streams"], post[..., None], comb)
    with pytest.raises(TypeError, match=r"y must be torch\.float32"):
        mhc_post(x.half(), call["streams"], post, comb)


def test_more_streams_than_the_kernels_take(device):
    call = arguments(device, count=5)
    with pytest.raises(ValueError, match="up to 4 streams of 16384, not 5 of 64"):
        mhc_pre(**call, backend="triton")
    check_sublayer(call, "reference")
