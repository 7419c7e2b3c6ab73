"""Collectives of unequal parts over gloo, which data-parallel ranks need for their experts."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if not isinstance(input_, torch.Tensor):
            return [self._gather_rows(tensor, dim, sizes) for tensor in input_]
        return self._gather_rows(input_, dim, sizes)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        parts = self.all_reduce(input_.clone()).split(
            sizes or input_.shape[dim] // self.world_size, dim
        )
        return parts[self.rank_in_group]

    def _gather_rows(self, tensor: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        rows = tensor.movedim(dim, 0)
        sizes = sizes or [len(rows)] * self.world_size
        padded = rows.new_zeros(max(sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = zip(self.all_gather(padded, 0).chunk(self.world_size), sizes, strict=True)
        return torch.cat([part[:size] for part, size in parts]).movedim(0, dim)
