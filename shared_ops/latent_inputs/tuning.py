"""The tile of the queries' product.

On an H100, with DeepSeek V3.2's 16 heads, a call took 6 µs for one token and 170 for 8,192. Tiles
of 64 tokens took 6 and 132, but spill their registers in float32.
"""

TILE = {"BLOCK_T": 32, "BLOCK_N": 64, "BLOCK_K": 128, "num_warps": 4}
