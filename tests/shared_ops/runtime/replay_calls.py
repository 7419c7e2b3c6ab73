"""Real operators on a pretended GPU, where each launch is listed with its arguments."""

import gc
from functools import partial
from unittest.mock import patch

import torch
from triton.compiler import CompiledKernel

import shared_ops
from shared_ops import encoder_attention, indexer_topk, sparse_mla_attention, write_mla_cache
from shared_ops.runtime.launch import Launcher
from tests.shared_ops import layer_calls
from tests.shared_ops.indexer.batches import make_batch
from tests.shared_ops.jet.problems import JET_2B, Core
from tests.shared_ops.sparse_mla.problems import problem

CALLS = 4  # plain, recorded, replayed and replayed


def _sparse():
    call = problem("cpu", 135, 16, 256)  # one whole wave, and a split tail
    lengths = torch.ones(135, dtype=torch.int32)
    return partial(sparse_mla_attention, **call, topk_length=lengths, backend="hopper")


def _cache_write():
    rows, kv = torch.ones(3, 576).bfloat16(), problem("cpu")["kv"]
    return partial(write_mla_cache, *rows.split(512, 1), kv, torch.arange(3), backend="triton")


def _indexer():
    batch = make_batch([(3, 100)], "cpu", heads=64)
    return partial(indexer_topk, *batch, 2048, max_keys=100, backend="hopper")


def _encoder():
    return partial(
        encoder_attention, *torch.ones(1, 30, 3, 2, 64).half().unbind(2), backend="hopper"
    )


def _jet():
    return partial(Core(lengths=[1, 70], **JET_2B | {"heads": 2}, device="cpu").run, "hopper")


def _call(name):
    if make := layer_calls.CALLS.get(name):
        return partial(getattr(shared_ops, name), **make("cpu"), backend="triton")
    return globals()[f"_{name}"]()


def _described(value, live, order):
    """A tensor or its address becomes its storage's number, by first use, and its offset."""
    if isinstance(value, tuple):
        return [_described(item, live, order) for item in value]
    if isinstance(value, torch.Tensor):
        value = value.data_ptr()
    for start, size in live.items():
        if type(value) is int and start <= value < start + size:
            return order.setdefault(start, len(order)), value - start
    return value


def check_replays(*names):
    """A replayed call passes what a plain call would, from its own tensors."""
    compile_only, launches, order = CompiledKernel.__getitem__, [], {}

    def listed(kernel, grid, *args):
        compile_only(kernel, grid)(*args)
        storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
        live = {storage.data_ptr(): storage.nbytes() for storage in storages}
        launches[-1].append((kernel.hash, grid, _described(args, live, order)))

    CompiledKernel.__getitem__ = lambda kernel, grid: partial(listed, kernel, grid)
    gc.freeze()
    for name in names:
        for number, call in enumerate([_call(name) for _ in range(CALLS)]):
            launches.append([])
            order.clear()
            with patch.object(Launcher, "__call__", Launcher.__call__ if number < 2 else None):
                call()
        assert launches[-3] == launches[-2] == launches[-1] != [], name
