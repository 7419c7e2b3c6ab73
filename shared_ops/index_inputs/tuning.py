"""Tile sizes for the indexer's inputs. The kernels are bound by memory, and are not tuned."""

from shared_ops.runtime.arithmetic import next_power_of_2

_VALUES_PER_PROGRAM = 2048


def tile(dim: int) -> dict[str, int]:
    block = next_power_of_2(dim)
    return {"DIM": dim, "BLOCK_ROWS": max(1, _VALUES_PER_PROGRAM // block), "BLOCK_D": block}
