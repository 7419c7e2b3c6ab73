"""The layouts of a cache row."""

import torch

from shared_ops.runtime.checks import check_choice, check_dense_rows, check_tensor

PLAIN = "plain"
FP8_DS_MLA = "fp8_ds_mla"
KV_FORMATS = (PLAIN, FP8_DS_MLA)

LATENT_DIM = 512
ROPE_DIM = 64

# An fp8_ds_mla row: 512 e4m3 values, a float32 scale for each 128 of them, 64 bfloat16 of rope.
SCALE_GROUP = 128
SCALES_OFFSET = LATENT_DIM
ROPE_OFFSET = SCALES_OFFSET + 4 * (LATENT_DIM // SCALE_GROUP)
FP8_ROW_BYTES = ROPE_OFFSET + 2 * ROPE_DIM

# A group's scale is its largest magnitude, at least SMALLEST_AMAX, times SCALE_PER_AMAX.
SCALE_PER_AMAX = 1 / 448
SMALLEST_AMAX = 1e-20


def check_cache(kv: torch.Tensor, kv_format: str, width: int, like: torch.Tensor) -> None:
    """`kv` must hold rows of `width` values in this format, for tensors such as `like`."""
    check_choice("kv_format", kv_format, KV_FORMATS)
    if kv_format == PLAIN:
        check_tensor("kv", kv, ("pages", "page_size", width), (like.dtype,), like.device)
    else:
        check_tensor("kv", kv, ("pages", "page_size", FP8_ROW_BYTES), (torch.uint8,), like.device)
        if width not in (LATENT_DIM, LATENT_DIM + ROPE_DIM):
            raise ValueError(f"kv_format {kv_format!r} holds 512 or 576 values a row, not {width}")
    check_dense_rows("kv", kv)


def paging(kv: torch.Tensor) -> tuple[int, int, int, int]:
    """The slot count, page size, page stride and row stride.

    Evenly spaced rows count as pages of one, which spares a kernel the division.
    """
    pages, page_size, _ = kv.shape
    page_stride, row_stride, _ = kv.stride()
    if page_size == 1:
        return pages, 1, page_stride, 0
    if pages == 1 or page_size == 0 or page_stride == page_size * row_stride:
        return pages * page_size, 1, row_stride, 0
    return pages * page_size, page_size, page_stride, row_stride


def row_alignment(kv: torch.Tensor) -> int:
    """The largest power of two, up to 16, that divides the address and the strides of `kv`."""
    _, _, page_stride, row_stride = paging(kv)
    bits = kv.data_ptr() | page_stride | row_stride | 16
    return bits & -bits


def encode_rows(latent: torch.Tensor, rope: torch.Tensor | None, kv_format: str) -> torch.Tensor:
    if kv_format == PLAIN:
        return latent if rope is None else torch.cat([latent, rope], -1)
    groups = latent.float().unflatten(-1, (-1, SCALE_GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(SMALLEST_AMAX) * SCALE_PER_AMAX
    values = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    rope = latent.new_zeros(len(latent), ROPE_DIM) if rope is None else rope
    parts = (values.flatten(1), scales.flatten(1), rope.bfloat16())
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def decode_rows(rows: torch.Tensor, kv_format: str) -> torch.Tensor:
    """Contiguous rows of the cache, as float32."""
    if kv_format == PLAIN:
        return rows.float()
    values = rows[..., :SCALES_OFFSET].view(torch.float8_e4m3fn).float()
    scales = rows[..., SCALES_OFFSET:ROPE_OFFSET].view(torch.float32)
    latent = values.unflatten(-1, (-1, SCALE_GROUP)) * scales[..., None]
    return torch.cat([latent.flatten(-2), rows[..., ROPE_OFFSET:].view(torch.bfloat16).float()], -1)
