"""Dividing heads among tensor-parallel ranks."""

from shared_ops.runtime.checks import check_int


def shard(field: str, total: int, ranks: int) -> int:
    """One rank's share of something that must divide evenly."""
    check_int(field, total, 1)
    if total % ranks:
        raise ValueError(f"{field} ({total}) does not divide among {ranks} tensor-parallel ranks")
    return total // ranks


def shard_or_replicate(field: str, total: int, ranks: int) -> int:
    """One rank's share of groups or KV heads, which are copied where ranks outnumber them."""
    check_int(field, total, 1)
    if total % ranks and ranks % total:
        raise ValueError(
            f"{field} ({total}) neither divides among {ranks} tensor-parallel ranks "
            "nor can be replicated evenly across them"
        )
    return max(1, total // ranks)
