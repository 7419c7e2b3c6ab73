"""DeepSeek V4's layer as vLLM runs it by default: a context of a million, and a card of cache."""

import mmap
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch import nn

from shared_ops import PoolState
from shared_ops.models.v4.attention import Attention
from shared_ops.models.v4.caches import Caches, Pages, Pooled, Reach
from shared_ops.models.v4.config import pool_width
from shared_ops.runtime.dispatch import all_operators
from testbed.cases.deepseek_v4 import CONFIG
from tests.support.ahead_of_time import compile_launches

_NORESERVE = 0x4000
_PAGE_BYTES = 2**16  # holds a page of any cache


class _Linear(nn.Linear):
    def forward(self, x):
        return super().forward(x), None


class _Linears:
    rank, ranks = 0, 1

    def split_by_output(self, name, inputs, outputs):
        return _Linear(inputs, outputs, bias=False)

    split_by_input = split_by_output

    def replicated(self, name, inputs, outputs):
        return _Linear(inputs, sum(outputs), bias=False)


def layer_of(ratio):
    layer = Attention(SimpleNamespace(**CONFIG), ratio, _Linears(), None, "fp8_dsv4").bfloat16()
    layer.rope, layer.attn_sink.data = torch.rand(2**12, 64), layer.attn_sink.float()
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_(0, 0.1)
    return layer


def caches_of(layer, blocks, stride, table, request_ids, max_length):
    """All in one pool of blocks, of which only the pages that are used take memory."""
    room = mmap.mmap(-1, blocks * stride, mmap.MAP_PRIVATE | _NORESERVE)
    pool = torch.frombuffer(room, dtype=torch.uint8).view(blocks, -1, _PAGE_BYTES)
    places = iter(range(5))

    def pages(rows, width, dtype=torch.uint8):
        page = pool[:, next(places)].view(dtype)
        return Pages(page[:, : rows * width].unflatten(1, (rows, width)), table)

    def pooled(width, row):
        rows = {4: 4, 128: 8}[layer.ratio]
        state = pages(rows, 2 * pool_width(layer.ratio, width), torch.float32).cache
        return Pooled(pages(256 // layer.ratio, row), PoolState(*state.chunk(2, -1), table, rows))

    stores = pages(64, 584), pooled(512, 584), layer.indexer and pooled(128, 132)
    return Caches(request_ids, max_length, *stores)


def attend(layer, x, first, caches):
    positions = first + torch.arange(len(x))
    reach = Reach.of(positions, layer.window, [layer.ratio])
    return layer.attend(layer.project(x, positions), reach, caches)


def choose_kernels_on_the_cpu(setattr):
    for operator in all_operators():
        eager = {k: replace(v, automatic=lambda _: True) for k, v in operator.backends.items()}
        setattr(operator, "backends", eager)
        setattr(operator, "_selected", {})


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
def test_pages_past_two_billion_values_of_every_cache(monkeypatch):
    choose_kernels_on_the_cpu(monkeypatch.setattr)
    layer, x = layer_of(4), torch.randn(9, CONFIG["hidden_size"], dtype=torch.bfloat16)
    table = torch.tensor([[11, 9, 10]], dtype=torch.int32)

    def two_steps(stride):
        """The second pools what the first left in the states."""
        caches = caches_of(layer, 12, stride, table, table.new_zeros(6), 9)
        attend(layer, x[:6], 0, caches)
        out = attend(layer, x[6:], 6, caches._replace(request_ids=table.new_zeros(3)))
        return out, caches.index_keys.pages.cache[11].clone()

    for far, near in zip(two_steps(2**30), two_steps(5 * _PAGE_BYTES), strict=True):
        assert near.any()
        assert torch.equal(far, near)


def _named_not_built(source, **options):
    from triton.compiler import CompiledKernel

    kernel = CompiledKernel.__new__(CompiledKernel)
    kernel.name, kernel.hash, kernel.module = source.name, source.hash(), None
    kernel.asm, kernel.metadata = {"ttgir": ""}, MagicMock(shared=0, tmem_size=0)
    return kernel


def warm_up_then_serve(ratio):
    """vLLM warms up on all the blocks that it has reserved, and then binds those that fit."""
    choose_kernels_on_the_cpu(setattr)
    layer, stride, context = layer_of(ratio), 5 * _PAGE_BYTES, 2**20
    padding, table = torch.tensor([-1], dtype=torch.int32), torch.zeros(2, context // 4).int()
    with patch("triton.compiler.compile", side_effect=_named_not_built) as compile_kernel:
        layer.warm_up(caches_of(layer, 32, stride, padding.new_zeros(1, 1), padding, context))
        assert compile_kernel.call_count > 6
        compile_kernel.reset_mock()
        for tokens, longest in ((1, 1), (3, context), (17, 300), (1030, 4300), (1030, 65_539)):
            caches = caches_of(layer, 19, stride, table, padding.new_zeros(tokens), longest)
            x = torch.zeros(tokens, CONFIG["hidden_size"], dtype=torch.bfloat16)
            attend(layer, x, 0, caches._replace(long_chunks=[slice(1, tokens)] * (tokens > 1024)))
    assert [call.args[0].name for call in compile_kernel.call_args_list] == []


@pytest.mark.parametrize(("ratio", "arch"), [(4, 90), (128, 80)])
def test_no_step_compiles_after_the_cache_is_bound_again(ratio, arch):
    assert compile_launches(warm_up_then_serve, arch, ratio)
