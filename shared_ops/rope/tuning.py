"""The rope kernel's tile. It is sized by registers, and has not been measured."""

from shared_ops.runtime.arithmetic import next_power_of_2

_VALUES_PER_PROGRAM = 2048  # 16 for each thread


def tile(dim: int) -> dict[str, int]:
    columns = next_power_of_2(dim)
    return {"BLOCK_R": max(1, _VALUES_PER_PROGRAM // columns), "BLOCK_D": columns}
