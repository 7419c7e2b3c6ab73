"""The pooling kernels' tiles. They are sized by registers, and have not been measured."""

from shared_ops.runtime.arithmetic import next_power_of_2

EXPANDED_COLUMNS = 1024
_VALUES_PER_PROGRAM = 4096


def pool_tile(members: int, dim: int) -> dict[str, int]:
    """A thread holds up to 16 values, and as many scores and biases."""
    columns = next_power_of_2(dim)
    rows = min(next_power_of_2(members), _VALUES_PER_PROGRAM // columns)
    return {"BLOCK_M": rows, "BLOCK_D": columns, "num_warps": max(1, rows * columns // 512)}


def save_tile(width: int) -> dict[str, int]:
    columns = next_power_of_2(width)
    return {"BLOCK_T": max(1, min(32, _VALUES_PER_PROGRAM // columns)), "BLOCK_W": columns}
