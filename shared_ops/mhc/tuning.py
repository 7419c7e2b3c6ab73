"""The mHC kernels' tiles. They are sized by registers, and have not been measured."""

from shared_ops.runtime.arithmetic import next_power_of_2

# The split does not depend on the batch, so neither does a token's result. It gives one token of
# four streams of 4,096 to 32 programs, and costs a prefill an eighth more traffic.
COLUMNS_PER_SPLIT = 512
PROJECTION = {"BLOCK_T": 32, "BLOCK_K": 64, "num_stages": 3}
SINKHORN_TOKENS = 8
POST_COLUMNS = 1024


def mix_warps(hidden: int) -> int:
    """A thread holds up to 32 values of a stream, and at least two where there are several warps.

    With one, a sum of squares rounds differently in each lane, and Triton 3.8 has all lanes store
    it to one place.
    """
    values = next_power_of_2(hidden)
    return max(1, min(4, values // 64), values // 1024)
