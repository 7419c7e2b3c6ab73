"""The cache write and the mapping from positions to slots."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shared_ops import positions_to_slots, write_mla_cache
from tests.shared_ops.sparse_mla.problems import BF16, FP16, unpack_fp8
from tests.support.tensors import Guarded

both_backends = pytest.mark.parametrize("backend", ["reference", "triton"])


@both_backends
@settings(max_examples=10)
@given(
    seed=st.integers(0, 2**16),
    dtype=st.sampled_from([BF16, FP16, torch.float32]),
    rope_dim=st.sampled_from([64, 0]),
    paging=st.sampled_from([(1, 0), (5, 16), (16, 0)]),
)
def test_write_touches_only_the_valid_slots(
    device, backend, kv_format, seed, dtype, rope_dim, paging
):
    torch.manual_seed(seed)
    (page_size, gap), pages, fp8 = paging, 6, kv_format != "plain"
    count = pages * page_size
    shape = (pages, page_size, 656 if fp8 else 512 + rope_dim)
    cache = Guarded(shape, torch.uint8 if fp8 else dtype, device, gap)
    sizes = torch.logspace(-3, 3, 7, device=device)[:, None]
    rows = (torch.randn(7, 512 + rope_dim, device=device) * sizes).to(dtype)
    written = torch.randperm(count, device=device)[:4]
    slots = torch.cat([written, torch.tensor([-1, count, 2**32], device=device)])

    rope = rows[:, 512:] if rope_dim else None
    write_mla_cache(rows[:, :512], rope, cache.tensor, slots, kv_format=kv_format, backend=backend)

    cache.assert_intact()
    stored = cache.tensor.reshape(count, -1).clone()
    if fp8:
        values, latent = unpack_fp8(stored[written]), rows[:4, :512].double()
        amax = latent.unflatten(1, (4, 128)).abs().amax(2).repeat_interleave(128, 1)
        # Half a step of e4m3's three mantissa bits, or of its subnormals.
        half_step = torch.maximum(latent.abs() / 16, amax / 448 / 1024)
        assert ((values[:, :512] - latent).abs() <= half_step).all()
        assert torch.equal(values[:, 512 : 512 + rope_dim], rows[:4, 512:].to(BF16).double())
    else:
        assert torch.equal(stored[written], rows[:4])
    stored.view(torch.uint8)[written] = 0xFF
    assert (stored.view(torch.uint8) == 0xFF).all()


def written_bytes(latent, backend):
    kv = torch.zeros(len(latent), 1, 656, dtype=torch.uint8, device=latent.device)
    slots = torch.arange(len(latent), device=latent.device)
    write_mla_cache(latent, latent[:, :64], kv, slots, kv_format="fp8_ds_mla", backend=backend)
    return kv[:, 0]


def test_both_backends_write_the_same_bytes(device):
    latent = torch.randn(8, 512, device=device) * torch.randn(8, 512, device=device).mul(3).exp()
    latent[0] = 0
    assert torch.equal(written_bytes(latent, "triton"), written_bytes(latent, "reference"))


@both_backends
def test_nan_reaches_the_scale_of_its_group(device, backend):
    latent = torch.randn(1, 512, device=device)
    latent[0, 130] = math.nan
    scales = written_bytes(latent, backend)[0, 512:528].view(torch.float32)
    assert scales.isnan().tolist() == [False, True, False, False]


@both_backends
@settings(max_examples=10)
@given(seed=st.integers(0, 2**16), topk=st.integers(0, 600), page_size=st.sampled_from([1, 7, 64]))
def test_positions_map_through_the_block_table(device, backend, seed, topk, page_size):
    torch.manual_seed(seed)
    table = torch.randint(-1, 50, (3, 10), dtype=torch.int32)[:, :5]
    positions = torch.randint(-3, 5 * page_size + 3, (5, topk), dtype=torch.int32)
    positions[:, :1] = 2143289344
    requests = [2, 0, -1, 3, 1]

    def slot(request, position):
        if not (0 <= request < 3 and 0 <= position < 5 * page_size):
            return -1
        page = int(table[request, position // page_size])
        return page * page_size + position % page_size if page >= 0 else -1

    expected = [
        [slot(r, p) for p in row] for r, row in zip(requests, positions.tolist(), strict=True)
    ]
    in_place = Guarded.holding(positions.to(device), gap=3)
    ids = torch.tensor(requests, device=device)
    positions_to_slots(
        in_place.tensor, table.to(device), ids, page_size, out=in_place.tensor, backend=backend
    )
    in_place.assert_intact()
    assert in_place.tensor.tolist() == expected
