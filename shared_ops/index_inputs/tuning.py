"""Tile sizes for the indexer's inputs."""

from shared_ops.runtime.arithmetic import next_power_of_2

# On an H100, `prepare_index_inputs` of 8,192 tokens took 100 µs, and 113 at half or twice this.
_VALUES_PER_PROGRAM = 2048


def tile(dim: int) -> dict[str, int]:
    block = next_power_of_2(dim)
    return {"DIM": dim, "BLOCK_ROWS": max(1, _VALUES_PER_PROGRAM // block), "BLOCK_D": block}
