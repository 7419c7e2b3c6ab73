"""Which tokens belong to which sequence, and where each sequence keeps its state."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch

from shared_ops.runtime.checks import INDEX_DTYPES, check_int, check_tensor

_BOOL = (torch.bool,)


class SequenceBatch(NamedTuple):
    """A packed batch of prefills and decodes, in any order.

    A sequence with a negative slot is padding, as are the tokens past `cu_seqlens[-1]`: they come
    back as zeros and touch no state. An empty sequence leaves its slot alone.
    """

    cu_seqlens: torch.Tensor  # int32 or int64 [sequences + 1]
    state_slots: torch.Tensor  # int32 or int64 [sequences]
    has_state: torch.Tensor  # bool [sequences]; False starts from zero, whatever the slot holds
    # How many leading sequences have one token. It saves idle programs; any value is correct.
    num_decodes: int = 0

    def check(self, device: torch.device) -> None:
        check_tensor("state_slots", self.state_slots, ("sequences",), INDEX_DTYPES, device)
        sequences = self.state_slots.shape[0]
        check_tensor("cu_seqlens", self.cu_seqlens, (sequences + 1,), INDEX_DTYPES, device)
        check_tensor("has_state", self.has_state, (sequences,), _BOOL, device)
        check_int("num_decodes", self.num_decodes, 0)

    def check_values(self, tokens: int, slots: int) -> None:
        """Reads the tensors, so on a GPU only the reference backend calls it."""
        bounds = self.cu_seqlens.tolist()
        if bounds[0] != 0 or bounds[-1] > tokens or any(a > b for a, b in pairwise(bounds)):
            raise ValueError(
                f"cu_seqlens must start at 0, never fall, and end within the {tokens} tokens"
            )
        used = [slot for _, slot, _ in self.live_sequences()]
        if used and max(used) >= slots:
            raise ValueError(f"state_slots names slot {max(used)} of a pool of {slots}")
        if len(set(used)) < len(used):
            raise ValueError("state_slots gives one slot to two sequences")

    def live_sequences(self) -> Iterator[tuple[slice, int, bool]]:
        """The rows, slot and has_state of each sequence that is neither padding nor empty."""
        bounds = pairwise(self.cu_seqlens.tolist())
        for (start, end), slot, resumes in zip(
            bounds, self.state_slots.tolist(), self.has_state.tolist(), strict=True
        ):
            if slot >= 0 and end > start:
                yield slice(start, end), slot, resumes
