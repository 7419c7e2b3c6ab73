"""The backends for the inputs of sparse MLA."""

import torch

from shared_ops.formats.page import LATENT_DIM, ROPE_DIM, PageFormat
from shared_ops.formats.plain import PLAIN
from shared_ops.runtime.dispatch import Operator, reference_backend, triton_backend
from shared_ops.sparse_mla.backends import format_refusal


def _refusal(
    device: torch.device,
    dtype: torch.dtype,
    widths: tuple[int, int] = (LATENT_DIM, ROPE_DIM),
    kv_format: PageFormat = PLAIN,
    alignment: int = 16,
) -> str | None:
    if widths not in ((LATENT_DIM, ROPE_DIM), (LATENT_DIM, 0)):
        return f"it takes {LATENT_DIM} latent values and {ROPE_DIM} or no rope, not {widths}"
    return format_refusal(device, dtype, kv_format, alignment)


PREPARE_LATENT_INPUTS = Operator(
    "prepare_latent_inputs",
    triton_backend("shared_ops.latent_inputs.portable:prepare_latent_inputs", refusal=_refusal),
    reference_backend("shared_ops.latent_inputs.reference:prepare_latent_inputs"),
)
