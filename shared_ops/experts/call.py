"""The values that the experts' backends receive. A call's arguments have been checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from shared_ops.runtime.checks import check_dense_rows, check_not_empty, check_tensor

_VALUE_DTYPES = {
    "fp8_block": (torch.float8_e4m3fn, torch.uint8),
    "mxfp4": (torch.uint8, torch.int8),
}
_SCALE_DTYPES = (torch.float32, torch.float8_e8m0fnu, torch.uint8)
_MXFP4_BLOCK = (1, 32)
QUANTIZED_FORMATS = tuple(_VALUE_DTYPES)


class Weights(NamedTuple):
    """Matrices `[..., rows, columns]` as a checkpoint stores them."""

    values: Tensor
    scales: Tensor | None
    format: str

    @property
    def columns(self) -> int:
        return self.values.shape[-1] * (2 if self.format == "mxfp4" else 1)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns under one scale."""
        if self.scales is None:
            return 1, 1
        return self.values.shape[-2] // self.scales.shape[-2], self.columns // self.scales.shape[-1]

    def check(self, name: str, shape: tuple[int | str, ...], like: Tensor) -> None:
        """`shape` is that of the stored values. Plain ones have the dtype of `like`."""
        dtypes, hint = _VALUE_DTYPES.get(self.format, (like.dtype,)), f" for {self.format!r}"
        check_tensor(name, self.values, shape, dtypes, like.device, hint)
        check_not_empty(name, self.values)
        check_dense_rows(name, self.values)
        if (self.scales is None) != (self.format == "plain"):
            raise ValueError(f"{name}'s scales must be given unless weight_format is 'plain'")
        if self.scales is not None:
            self._check_scales(f"{name}'s scales", self.scales)

    def _check_scales(self, name: str, scales: Tensor) -> None:
        shape = (*self.values.shape[:-2], "row blocks", "column blocks")
        check_tensor(name, scales, shape, _SCALE_DTYPES, self.values.device)
        check_not_empty(name, scales)
        matrix, grid = (self.values.shape[-2], self.columns), tuple(scales.shape[-2:])
        # With ragged blocks, the shapes would not tell the block's size.
        whole = all(
            side * count == size and side & (side - 1) == 0
            for side, count, size in zip(self.block, grid, matrix, strict=True)
        )
        if not whole or (self.format == "mxfp4" and self.block != _MXFP4_BLOCK):
            blocks = "of 1 by 32" if self.format == "mxfp4" else "whose sides are powers of two"
            raise ValueError(
                f"{name} must cut a matrix of {list(matrix)} into whole blocks {blocks}; "
                f"got {list(grid)}"
            )


class ExpertsCall(NamedTuple):
    x: Tensor
    gate_up: Weights
    down: Weights
    expert_ids: Tensor
    expert_weights: Tensor
    limit: float | None
    out: Tensor
