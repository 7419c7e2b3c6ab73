"""Small runs of the operators as the engines call them, on a device and again on the CPU.

The CPU's run is in float32, on the reference backend.
"""

import os
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

import shared_ops as ops
from shared_ops.formats import format_named
from shared_ops.jet import JetWeights, SequenceBatch, jet_core, project_token, projection_layout
from shared_ops.runtime.usage import USAGE_DIR_VARIABLE, note_usage, read_usage

_TOLERANCE = 2e-2  # in relative norm; right answers in bfloat16 come within about a quarter of it
_PAGE, _KEYS, _TOPK = 64, 512, 128


class _Inputs:
    """Tensors that hold the same values on every device and in every dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator) * scale
        return values.bfloat16().to(self.dtype).to(self.device)

    def ints(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)

    def bytes(self, *shape: int, among: range) -> torch.Tensor:
        values = torch.randint(among.start, among.stop, shape, generator=self._generator)
        return values.to(torch.uint8).to(self.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def block_table(self) -> torch.Tensor:
        return self.ints(torch.randperm(_KEYS // _PAGE, generator=self._generator)[None])


def _sparse_mla(kv_format: str, width: int, make: _Inputs) -> torch.Tensor:
    page = format_named(kv_format)
    kv = make.zeros(_KEYS // _PAGE, _PAGE, page.row_size or width, dtype=page.dtype)
    latent, rope = make.normal(_KEYS, 512), make.normal(_KEYS, 64) if width > 512 else None
    ops.write_mla_cache(latent, rope, kv, make.ints(range(_KEYS)), kv_format=kv_format)
    positions = make.ints([range(start, start + 3 * _TOPK, 3) for start in (-90, 0, 100)])
    slots = ops.positions_to_slots(positions, make.block_table(), make.ints([0] * 3), _PAGE)
    q = make.normal(3, 64, width)
    return ops.sparse_mla_attention(q, kv, slots, width**-0.5, kv_format=kv_format)[0]


def _two_caches(make: _Inputs) -> torch.Tensor:
    caches = [make.zeros(_KEYS // size, size, 584, dtype=torch.uint8) for size in (_PAGE, 2)]
    slots, rows = make.ints(range(_KEYS)), make.zeros(_KEYS, 512)
    for kv in caches:
        ops.write_mla_cache(make.normal(_KEYS, 512), None, kv, slots, kv_format="fp8_dsv4")
    ops.read_mla_cache(caches[1], slots, rows, kv_format="fp8_dsv4")
    picks = make.ints([range(start, start + 3 * _TOPK, 3) for start in (-90, 0, 100)])
    return ops.sparse_mla_attention(
        *(rows[:48].view(3, 16, 512), caches[0], picks, 512**-0.5),
        extra_kv=caches[1],
        extra_indices=picks,
        kv_format="fp8_dsv4",
    )[0]


def _indexer(make: _Inputs) -> torch.Tensor:
    """The scores of the picked keys, which a swapped near-tie hardly changes."""
    cache = make.zeros(_KEYS // _PAGE, _PAGE, 132, dtype=torch.uint8)
    ops.write_index_cache(make.normal(_KEYS, 128), cache, make.ints(range(_KEYS)))
    q, weights = ops.quantize_index_queries(make.normal(3, 64, 128), make.normal(3, 64))
    batch = (q, weights, cache, make.block_table(), make.ints([0] * 3), make.ints([200, 511, 512]))
    picked = ops.indexer_topk(*batch, _TOPK, max_keys=_KEYS).cpu().long()
    return ops.indexer_scores(*batch, max_keys=_KEYS).cpu().gather(1, picked).sort().values


def _index_inputs(make: _Inputs) -> torch.Tensor:
    """The keys, in float32 everywhere: a rounding before e4m3's would move some by a whole step."""
    q, k, weights = (make.normal(3, *shape).float() for shape in ((64, 128), (128,), (64,)))
    rope, norm = tuple(make.normal(2, 9, 32)), (make.normal(128), make.normal(128))
    cache, at = make.zeros(1, 9, 132, dtype=torch.uint8), make.ints([8, 0, 3])
    inputs = q, k, weights, at, rope, norm, cache, at
    ops.prepare_index_inputs(*inputs, norm_eps=1e-6, interleaved=False, hadamard=True)
    keys, scales = ops.index_cache_views(cache.cpu())
    return keys.float() * scales[..., None]


def _latent_inputs(make: _Inputs) -> torch.Tensor:
    """The queries, then the cache's rows."""
    q, key_weights = make.normal(3, 4, 192), make.normal(4, 128, 512, scale=128**-0.5)
    kv, at = make.zeros(1, 9, 576), make.ints([8, 0, 3])
    inputs = q, key_weights, make.normal(3, 576), at, tuple(make.normal(2, 9, 32)), kv, at
    q = ops.prepare_latent_inputs(*inputs, norm_weight=make.normal(512), norm_eps=1e-6)
    return torch.cat([q.flatten(0, 1), kv[0]])


def _encoder_attention(make: _Inputs) -> torch.Tensor:
    q, k, v = make.normal(3, 300, 4, 72)
    return ops.encoder_attention(q, k, v, make.ints([0, 64, 64, 300]))


def _jet(make: _Inputs) -> torch.Tensor:
    """A prefill of two prompts, then a decode step of both and of one, from the states left."""
    heads, key_dim, value_dim, features, taps = 2, 96, 256, 64, 4
    channels = heads * value_dim
    weights = JetWeights(
        taps_weight=make.normal(channels * taps, features, scale=0.1),
        taps_bias=make.normal(channels * taps),
        a_log=make.zeros(heads) - 3,  # a slow decay, so that the state matters
        dt_bias=make.normal(heads),
        norm_weight=make.normal(value_dim),
        norm_eps=1e-5,
    )
    pools = (
        make.zeros(2, channels, taps - 1),
        make.zeros(2, heads, value_dim, key_dim, dtype=torch.float32),
    )
    width, slots = projection_layout(heads, key_dim, value_dim, features).width, make.ints([1, 0])
    prefill = SequenceBatch(make.ints([0, 3, 80]), slots, make.ints([0, 0]).bool())
    decode = SequenceBatch(make.ints([0, 1, 2]), slots, make.ints([1, 1]).bool(), 2)
    projection = make.normal(width, 64, scale=0.1)
    prompts = jet_core(make.normal(80, width), weights, *pools, prefill)
    both = jet_core(make.normal(2, width), weights, *pools, decode)
    alone = SequenceBatch(make.ints([0, 1]), slots[:1], decode.has_state[:1], 1)
    token = project_token(make.normal(1, 64), projection, constant_weights=True)
    return torch.cat([prompts[[2, 40, 79]], both, jet_core(token, weights, *pools, alone)])


def _pooling(make: _Inputs) -> torch.Tensor:
    """DeepSeek V4's overlapping pools, in two steps that cut a group, and rope of a query."""
    values, scores = make.normal(2, 30, 256)
    positions, requests = make.ints(range(30)), make.ints([0] * 30)
    state = ops.PoolState(make.zeros(2, 8, 256), make.zeros(2, 8, 256), make.ints([[1]]))
    bias, weight, rope = (
        make.normal(4, 256),
        make.normal(128),
        (make.normal(30, 32), make.normal(30, 32)),
    )
    pool = partial(ops.gated_pool, overlap=True, norm_weight=weight, rope=rope)
    entries = [
        pool(values[rows], scores[rows], bias, state, positions[rows], requests[rows])
        for rows in (slice(6), slice(6, 30))
    ]
    q = ops.apply_rope(make.normal(30, 1, 128), positions, rope, norm_eps=1e-6)
    tokens = ops.pools_to_tokens(make.ints([[0, 2, -1]] * 30), positions, 4)
    return torch.cat([*entries, q[:, 0], tokens.repeat(1, 9)[:, :128].to(q.dtype).sin()])


def _mhc(make: _Inputs) -> torch.Tensor:
    streams, fn = make.normal(35, 4, 1024), make.normal(24, 4096, scale=0.02).float()
    scale, base, weight = make.normal(3), make.normal(24), make.normal(1024)
    x, post, comb = ops.mhc_pre(streams, fn, scale, base, norm_weight=weight)
    return ops.mhc_head(ops.mhc_post(x, streams, post, comb), fn[:4], scale[:1], base[:4])


def _experts(weight_format: str, make: _Inputs) -> torch.Tensor:
    packed = weight_format == "mxfp4"
    weights = []
    for rows in (256, 128):
        codes = make.bytes(3, rows, 64 if packed else 128, among=range(256))
        blocks = (rows, 4) if packed else (rows // 128, 1)
        scales = make.bytes(3, *blocks, among=range(121, 124))
        weights.append((codes if packed else codes & 0xBF, scales))  # e4m3 below 2
    (gate_up, gate_up_scales), (down, down_scales) = weights
    return ops.routed_experts(
        make.normal(5, 128), gate_up, down, make.ints([[2, 0], [1, -1]] * 2 + [[0, 1]]),
        make.normal(5, 2), weight_format=weight_format, gate_up_scales=gate_up_scales,
        down_scales=down_scales, limit=1.0,
    )  # fmt: skip


_Check = Callable[[_Inputs], torch.Tensor]
_CHECKS: dict[str, _Check] = {
    "sparse MLA": partial(_sparse_mla, "plain", 576),
    "sparse MLA, fp8 cache": partial(_sparse_mla, "fp8_ds_mla", 576),
    "sparse MLA, GLM-5.3's cache": partial(_sparse_mla, "plain", 512),
    "sparse MLA, GLM-5.3's fp8 cache": partial(_sparse_mla, "fp8_nope", 512),
    "sparse MLA, V4's two caches": _two_caches,
    "sparse MLA's norm and rope": _latent_inputs,
    "indexer": _indexer,
    "indexer's norm and rope": _index_inputs,
    "encoder attention": _encoder_attention,
    "Jet layer": _jet,
    "pooling and rope": _pooling,
    "mHC": _mhc,
    "experts, block-fp8": partial(_experts, "fp8_block"),
    "experts, MXFP4": partial(_experts, "mxfp4"),
}


def run_checks(device: torch.device, dtype: torch.dtype) -> list[dict[str, Any]]:
    # Encoder attention is all that twinhull serves on an NPU.
    names = ["encoder attention"] if device.type == "npu" else _CHECKS
    return [{"name": name} | _run(_CHECKS[name], device, dtype) for name in names]


def _run(check: _Check, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """`passed` is false on any fault, and `checked` only true if a kernel was compared."""
    try:
        expected, _ = _observed(check, _Inputs(torch.device("cpu"), torch.float32))
        actual, backends = _observed(check, _Inputs(device, dtype))
        error = ((actual - expected).norm() / expected.norm()).item()
    except Exception as failure:  # a report of the failure is what the user came for
        detail = f"{type(failure).__name__}: {str(failure)[-500:]}"
        return {"passed": False, "checked": False, "detail": detail}
    passed, kernels = error < _TOLERANCE, sorted(backends - {"reference"})
    detail = f"relative error {error:.1e}, limit {_TOLERANCE:.0e}"
    if kernels:
        detail += f", on {' and '.join(kernels)}"
    elif passed:
        detail = "the reference ran on both sides"
    return {"passed": passed, "checked": bool(kernels), "detail": detail}


def _observed(check: _Check, inputs: _Inputs) -> tuple[torch.Tensor, set[str]]:
    """The result, and the backends that ran. A server's own usage folder is left as it is."""
    with TemporaryDirectory() as folder, patch.dict(os.environ, {USAGE_DIR_VARIABLE: folder}):
        note_usage.cache_clear()
        return check(inputs).cpu().float(), {backend for _, backend in read_usage(folder)}
