"""DeepSeek V4's routers. Each gives float32 weights and int64 experts, `[tokens, topk]`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shared_ops.runtime.checks import INDEX_DTYPES, check_int, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES


def sqrt_softplus_routing(
    logits: Tensor, topk: int, bias: Tensor | None = None,
    *, renormalize: bool = True, scale: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each token's best experts, weighted by their scores, `sqrt(softplus(logits))`.

    Args:
        logits: `[tokens, experts]`.
        topk: How many experts a token gets.
        bias: `[experts]`, added to the scores for the choice only.
        renormalize: Whether a token's weights are divided by their sum.
        scale: Multiplies the weights after that.
    """
    scores = _scores(logits)
    check_int("topk", topk, 1)
    if topk > scores.shape[1]:
        raise ValueError(f"topk must be at most the {scores.shape[1]} experts; got {topk}")
    if bias is not None:
        check_tensor("bias", bias, (scores.shape[1],), FLOAT_DTYPES, logits.device)
    experts = (scores if bias is None else scores + bias).topk(topk).indices
    return _weights(scores, experts, renormalize, scale), experts


def hash_routing(
    logits: Tensor, token_ids: Tensor, table: Tensor,
    *, renormalize: bool = True, scale: float = 1.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The experts that a table fixes for each token, weighted as in `sqrt_softplus_routing`.

    Args:
        logits: `[tokens, experts]`.
        token_ids: `[tokens]`, each token's row of the table.
        table: `[vocabulary, topk]`, the checkpoint's `tid2eid`.
        renormalize, scale: As for `sqrt_softplus_routing`.
    """
    scores = _scores(logits)
    check_tensor("token_ids", token_ids, (len(scores),), INDEX_DTYPES, logits.device)
    check_tensor("table", table, ("vocabulary", "topk"), INDEX_DTYPES, logits.device)
    _check_below("token_ids", token_ids, len(table))
    experts = table.index_select(0, token_ids).long()
    _check_below("table's experts", experts, scores.shape[1])
    return _weights(scores, experts, renormalize, scale), experts


def _scores(logits: Tensor) -> Tensor:
    check_tensor("logits", logits, ("tokens", "experts"), FLOAT_DTYPES)
    return F.softplus(logits.float()).sqrt()


def _weights(scores: Tensor, experts: Tensor, renormalize: bool, scale: float) -> Tensor:
    weights = scores.gather(1, experts)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale


def _check_below(name: str, values: Tensor, end: int) -> None:
    """Not on a GPU, where reading them would break a CUDA graph, and indexing asserts the same."""
    if values.is_cpu and len(wrong := values[torch.logical_or(values < 0, values >= end)]):
        raise ValueError(f"{name} must be from 0 to {end - 1}; got {wrong[0].item()}")
