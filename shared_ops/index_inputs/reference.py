"""The indexer's inputs in plain PyTorch."""

import torch
from torch.nn.functional import layer_norm

from shared_ops.formats.index_page import E4M3, SMALLEST_PEAK, index_cache_views
from shared_ops.index_inputs.call import Steps
from shared_ops.runtime.hadamard import hadamard_rotate
from shared_ops.runtime.torch_helpers import row_pieces


def quantize_e4m3(
    x: torch.Tensor, weights: torch.Tensor | None, values: torch.Tensor, scales: torch.Tensor
) -> None:
    for tokens in row_pieces(len(x), x[0].numel()):
        values[tokens], row_scales = _round_rows(x[tokens])
        scales[tokens] = row_scales if weights is None else row_scales * weights[tokens]


def write_index_cache(k: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> None:
    pages, page_size, _ = cache.shape
    values, scales = index_cache_views(cache)
    slots = slots.long()
    kept = ((slots >= 0) & (slots < pages * page_size)).nonzero()[:, 0]
    for some in row_pieces(len(kept), k.shape[1]):
        tokens = kept[some]
        where = (slots[tokens] // page_size, slots[tokens] % page_size)
        rounded, scales[where] = _round_rows(k[tokens])
        values.view(torch.uint8)[where] = rounded.view(torch.uint8)


def prepare_index_inputs(
    q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, positions: torch.Tensor, steps: Steps,
    values: torch.Tensor, scales: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor,
) -> None:  # fmt: skip
    norm = k.shape[1:], steps.norm_weight.float(), steps.norm_bias.float(), steps.norm_eps
    for some in row_pieces(len(q), q[0].numel() + k.shape[1]):
        key = k[some].float()
        overflow = key.square().sum(1, keepdim=True) * 0  # NaN: the bias would pass for an answer
        heads = torch.cat([q[some].float(), (layer_norm(key, *norm) + overflow)[:, None]], 1)
        heads = _turned(heads, positions[some], steps)
        values[some], row_scales = _round_rows(heads[:, :-1])
        scales[some] = row_scales * weights[some]
        write_index_cache(heads[:, -1].to(k.dtype), cache, slots[some])


def _turned(x: torch.Tensor, positions: torch.Tensor, steps: Steps) -> torch.Tensor:
    """Overwrites x, float32 [tokens, heads, dim]."""
    length, pairs = steps.cos.shape
    rows = positions.clamp(0, length - 1)
    cos, sin = steps.cos[rows, None].float(), steps.sin[rows, None].float()
    part = x[..., : 2 * pairs]
    a, b = (part[..., ::2], part[..., 1::2]) if steps.interleaved else part.split(pairs, -1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    x.masked_fill_((rows != positions)[:, None, None], torch.nan)
    return hadamard_rotate(x) if steps.hadamard else x


def _round_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.float()
    peak = x.abs().amax(-1).clamp_min(SMALLEST_PEAK)
    mantissa, exponent = torch.frexp(peak)  # 448 is 0.875 · 2⁹
    scales = torch.ldexp(torch.ones_like(peak), exponent - 9 + (mantissa > 0.875))
    finite = peak.isfinite()
    values = torch.where(finite[..., None], x / scales[..., None], 0.0)
    return values.to(E4M3), scales.masked_fill_(~finite, float("nan"))
