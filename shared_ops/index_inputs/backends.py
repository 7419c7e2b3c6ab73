"""The backends for the indexer's inputs."""

import torch

from shared_ops.runtime.dispatch import Operator, reference_backend, triton_backend

_MAX_ROW = 8192  # a program holds whole rows in its registers


def _row_refusal(device: torch.device, dtype: torch.dtype, dim: int = 128) -> str | None:
    return f"it takes rows of up to {_MAX_ROW} values, not {dim}" if dim > _MAX_ROW else None


def _operator(name: str) -> Operator:
    return Operator(
        name,
        triton_backend(f"shared_ops.index_inputs.portable:{name}", refusal=_row_refusal),
        reference_backend(f"shared_ops.index_inputs.reference:{name}"),
    )


QUANTIZE_E4M3 = _operator("quantize_e4m3")
WRITE_INDEX_CACHE = _operator("write_index_cache")
PREPARE_INDEX_INPUTS = _operator("prepare_index_inputs")
