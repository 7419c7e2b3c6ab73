"""What holds alike for the operators: gradients, autocast and overlap."""

from functools import partial

import pytest
import torch

import shared_ops
from tests.shared_ops.index_inputs.test_prepare import problem as index_inputs
from tests.shared_ops.indexer.batches import make_batch
from tests.shared_ops.layer_calls import CALLS
from tests.shared_ops.sparse_mla.problems import problem


def arguments(name, device):
    if name in CALLS:
        return CALLS[name](device)
    with torch.device(device):
        rows, slots = torch.randn(3, 576).bfloat16(), torch.arange(3)
        q, scores = torch.randn(3, 4, 128), torch.randn(3, 50)
        kv, cache = rows.new_zeros(2, 4, 576), torch.zeros(1, 4, 132, dtype=torch.uint8)
    batch = make_batch([(3, 50)], device)._asdict()
    return {
        "sparse_mla_attention": problem(device),
        "write_mla_cache": {
            "latent": rows[:, :512],
            "rope": rows[:, 512:],
            "kv": kv,
            "slots": slots,
        },
        "quantize_e4m3": {"x": q},
        "prepare_index_inputs": index_inputs(device),
        "quantize_index_queries": {"q": q, "weights": batch["weights"]},
        "write_index_cache": {"k": q[:, 0], "cache": cache, "slots": slots},
        "indexer_scores": batch | {"max_keys": 50},
        "topk_positions": {"scores": scores, "key_counts": batch["key_counts"], "topk": 8},
        "indexer_topk": batch | {"topk": 8, "max_keys": 50},
    }[name]


def run(name, call, backend):
    """The tensors that come back, and the cache."""
    result = getattr(shared_ops, name)(**call, backend=backend)
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    cache = call["state"].values if "state" in call else call.get("kv", call.get("cache"))
    return results, torch.zeros(1) if cache is None else cache.clone()


def assert_same_bytes(first, second):
    for a, b in zip((*first[0], first[1]), (*second[0], second[1]), strict=True):
        assert torch.equal(a.detach().view(torch.uint8), b.detach().view(torch.uint8))


each_operator = pytest.mark.parametrize(
    "name",
    [
        "sparse_mla_attention", "write_mla_cache", "quantize_e4m3", "quantize_index_queries",
        "write_index_cache", "indexer_scores", "topk_positions", "indexer_topk",
        *CALLS,
        "prepare_index_inputs",
    ],
)  # fmt: skip
each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])


@each_operator
@each_backend
def test_backward_raises_and_no_cache_joins_a_graph(device, name, backend):
    call = arguments(name, device)
    expected = run(name, call, backend)
    for key in call.keys() & {"q", "latent", "x", "weights", "k", "scores", "streams"}:
        call[key] = call[key].clone().requires_grad_()
    results, cache = run(name, call, backend)
    assert_same_bytes((results, cache), expected)
    assert not cache.requires_grad
    for result in filter(torch.is_floating_point, results):
        with pytest.raises(RuntimeError, match=f"{name} is for inference"):
            result.backward(torch.zeros_like(result))


def test_backward_raises_under_torch_compile_too():
    call = problem("cpu")
    call["q"].requires_grad_()
    compiled = torch.compile(shared_ops.sparse_mla_attention, fullgraph=True, backend="aot_eager")
    out, _, _ = compiled(**call)
    assert torch.equal(out, shared_ops.sparse_mla_attention(**call)[0])
    with pytest.raises(RuntimeError, match="sparse_mla_attention is for inference"):
        out.sum().backward()


@each_operator
@each_backend
def test_autocast_changes_nothing(device, name, backend):
    call = arguments(name, device)
    expected = run(name, call, backend)
    with torch.autocast(device.type):
        assert_same_bytes(run(name, call, backend), expected)


def as_int32(tensor, *shape):
    return tensor.view(torch.int32).flatten()[: shape[0] * shape[1]].view(shape)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sparse_mla_attention", lambda c: {"out": c["q"][..., :512]}, "out .* overlap q"),
        ("sparse_mla_attention", lambda c: {"out": c["kv"][:2, :4, 64:]}, "out .* overlap kv"),
        (
            "sparse_mla_attention",
            lambda c: {"out": c["q"].clone().as_strided((2, 4, 512), (512, 256, 1))},
            "out must not overlap itself",
        ),
        ("write_mla_cache", lambda c: {"kv": c["kv"][:1].expand(2, -1, -1)}, "kv .* itself"),
        ("write_mla_cache", lambda c: {"rope": c["kv"][1, :3, :64]}, "kv .* overlap rope"),
        ("write_index_cache", lambda c: {"cache": c["cache"].expand(2, -1, -1)}, "cache .* itself"),
        ("topk_positions", lambda c: {"out": as_int32(c["scores"], 3, 8)}, "out .* overlap scores"),
        ("indexer_topk", lambda c: {"out": as_int32(c["cache"], 3, 8)}, "out .* overlap cache"),
        (
            "apply_rope",
            lambda c: {"x": c["x"][:, :1], "out": c["x"].view(6, 1, 16)[:3]},
            "overlap x",
        ),
        (
            "gated_pool",
            lambda c: {"state": c["state"]._replace(scores=c["state"].values)},
            "overlap",
        ),
        (
            "gated_pool",
            lambda c: {"values": c["state"].values[0, :5]},
            "state_values .* overlap values",
        ),
        ("pools_to_tokens", lambda c: {"ratio": 1, "out": c["pools"]}, "out .* overlap pools"),
        ("mhc_post", lambda c: {"y": c["streams"][:, 0], "out": c["streams"]}, "out .* overlap y"),
    ],
)
@each_backend
def test_what_is_written_overlaps_nothing(device, name, change, message, backend):
    call = arguments(name, device)
    call |= change(call)
    tensors = [x for x in call.values() if isinstance(x, torch.Tensor)]
    before = [x.contiguous().view(torch.uint8).clone() for x in tensors]
    with pytest.raises(ValueError, match=message):
        getattr(shared_ops, name)(**call, backend=backend)
    assert all(map(torch.equal, (x.contiguous().view(torch.uint8) for x in tensors), before))


def test_slots_may_replace_their_positions_but_not_shift_over_them():
    memory, table = torch.zeros(3, 8, dtype=torch.int32), torch.ones(1, 1, dtype=torch.int32)
    to_slots = partial(shared_ops.positions_to_slots, memory[:2], table, table.new_zeros(2), 16)
    with pytest.raises(ValueError, match="out is written in place, and must not overlap positions"):
        to_slots(out=memory[1:])
    assert (to_slots(out=memory[:2]) == 16).all()
