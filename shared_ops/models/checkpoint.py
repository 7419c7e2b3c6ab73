"""Checking a checkpoint's tensors on their way to a model's loader."""

from collections.abc import Callable, Iterable, Iterator

import torch

Shapes = dict[str, tuple[int, ...]]
Tensors = Iterable[tuple[str, torch.Tensor]]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NAMES_SHOWN = 8


class TensorCheck:
    """One load's tensors: each must be known and of the right shape, and none may be missing.

    `shapes` lists every tensor that the config has a use for, on any rank. `unused` picks those
    that a checkpoint may hold besides, which are dropped.
    """

    def __init__(self, shapes: Shapes, unused: Callable[[str], bool] = lambda name: False) -> None:
        self.shapes, self.unused = shapes, unused
        self.seen: set[str] = set()

    def each(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors to load, and holds on to none."""
        for name, tensor in tensors:
            if name.endswith("rotary_emb.inv_freq") or self.unused(name):
                continue
            self.check(name, tensor)
            self.seen.add(name)
            yield name, tensor

    def check(self, name: str, tensor: torch.Tensor) -> None:
        if name not in self.shapes:
            raise ValueError(f"the checkpoint has a tensor that its config has no use for: {name}")
        check_shape(name, tensor, self.shapes[name])

    def require(self, names: Iterable[str]) -> None:
        """After a whole load, with the names that this rank needs. A partial update skips it."""
        if missing := [name for name in names if name not in self.seen]:
            more = len(missing) - _NAMES_SHOWN
            shown = ", ".join(missing[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
            raise ValueError(f"the checkpoint lacks {shown}")


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"checkpoint tensor {name} has shape {list(tensor.shape)}, "
            f"but the config needs {list(shape)}"
        )
