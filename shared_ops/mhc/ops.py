"""mHC's public functions: checks, allocation and dispatch."""

import torch
from torch import Tensor

from shared_ops.mhc.backends import MHC_HEAD, MHC_POST, MHC_PRE
from shared_ops.mhc.call import MixCall
from shared_ops.runtime.checks import check_int, check_positive, check_tensor, output_like
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op

_FLOAT32 = (torch.float32,)


@forward_only
@replayed
def mhc_pre(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor,
    *, norm_weight: Tensor | None = None, norm_eps: float = 1e-6, eps: float = 1e-6,
    iterations: int = 20, backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """A sublayer's input, and the weights with which `mhc_post` adds its output to the streams.

    `fn · rmsnorm(flattened streams)` splits into S, S and S² logits. Each part is multiplied by
    its `scale` and shifted by `base`. Then pre = σ + eps, post = 2σ, and comb is a softmax of each
    row, plus eps, which Sinkhorn's iteration makes doubly stochastic.

    Args:
        streams: `[tokens, S, hidden]`. An expanded embedding is not copied.
        fn: `[2 S + S², S · hidden]`.
        scale, base: `[3]` and `[2 S + S²]`.
        norm_weight: `[hidden]`. If given, the input is RMS-normed and multiplied by it.
        norm_eps: Added to the mean square, in both norms.
        eps: Added to pre, to the softmax, and to each sum that comb is divided by.
        iterations: How often comb's columns are normalised. Its rows are, between those times.
        backend: A backend's name, or None for the fastest that supports the call.

    Returns:
        The input `Σ pre[i] · streams[i]`, `[tokens, hidden]`; and in float32, post `[tokens, S]`
        and comb `[tokens, S, S]`.
    """
    tokens, count, hidden = _checked_shape(streams)
    _check_weights(streams, fn, scale, base, (2 + count) * count, 3)
    _check_norm(streams, norm_weight, norm_eps, eps)
    check_int("iterations", iterations, 1)
    out = streams.new_empty(tokens, hidden)
    post = streams.new_empty(tokens, count, dtype=torch.float32)
    comb = streams.new_empty(tokens, count, count, dtype=torch.float32)
    norm = norm_weight, float(norm_eps), float(eps)
    _mhc_pre(streams, fn, scale, base, *norm, iterations, out, post, comb, backend)
    return out, post, comb


@opaque_op("mhc_pre", mutates=("out", "post", "comb"))
def _mhc_pre(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None,
    norm_eps: float, eps: float, iterations: int, out: Tensor, post: Tensor, comb: Tensor,
    backend: str | None,
) -> None:  # fmt: skip
    run = MHC_PRE.select(backend, streams.device, streams.dtype, **_traits(streams))
    if out.numel():
        weights = fn, scale, base, norm_weight
        run(MixCall(streams, *weights, norm_eps, eps, iterations, out, post, comb))


@forward_only
@replayed
def mhc_post(
    y: Tensor, streams: Tensor, post: Tensor, comb: Tensor,
    *, out: Tensor | None = None, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """The streams after a sublayer: `out[j] = post[j] · y + Σ comb[i, j] · streams[i]`.

    Args:
        y: `[tokens, hidden]`, the sublayer's output.
        streams: `[tokens, S, hidden]`, as is the result.
        post, comb: As `mhc_pre` gave them.
        out: Where to put the result. It may be `streams` itself.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    tokens, count, hidden = _checked_shape(streams)
    check_tensor("y", y, (tokens, hidden), (streams.dtype,), streams.device)
    check_tensor("post", post, (tokens, count), _FLOAT32, streams.device)
    check_tensor("comb", comb, (tokens, count, count), _FLOAT32, streams.device)
    out = output_like(out, streams)
    _mhc_post(y, streams, post, comb, out, backend)
    return out


@opaque_op("mhc_post", mutates=("out",), in_place=("streams",))
def _mhc_post(
    y: Tensor, streams: Tensor, post: Tensor, comb: Tensor, out: Tensor, backend: str | None
) -> None:
    run = MHC_POST.select(backend, streams.device, streams.dtype, **_traits(streams))
    if out.numel():
        run(y, streams, post, comb, out)


@forward_only
@replayed
def mhc_head(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor,
    *, norm_weight: Tensor | None = None, norm_eps: float = 1e-6, eps: float = 1e-6,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    """The streams summed into `[tokens, hidden]` after the last layer: `mhc_pre`'s first result.

    Args:
        streams, norm_weight, norm_eps, eps: As for `mhc_pre`.
        fn, scale, base: `[S, S · hidden]`, `[1]` and `[S]`.
        backend: A backend's name, or None for the fastest that supports the call.
    """
    tokens, count, hidden = _checked_shape(streams)
    _check_weights(streams, fn, scale, base, count, 1)
    _check_norm(streams, norm_weight, norm_eps, eps)
    out = streams.new_empty(tokens, hidden)
    _mhc_head(streams, fn, scale, base, norm_weight, float(norm_eps), float(eps), out, backend)
    return out


@opaque_op("mhc_head", mutates=("out",))
def _mhc_head(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None,
    norm_eps: float, eps: float, out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    run = MHC_HEAD.select(backend, streams.device, streams.dtype, **_traits(streams))
    if out.numel():
        run(MixCall(streams, fn, scale, base, norm_weight, norm_eps, eps, 0, out, None, None))


def _traits(streams: Tensor) -> dict[str, int]:
    return {"streams": streams.shape[1], "hidden": streams.shape[2]}


def _checked_shape(streams: Tensor) -> torch.Size:
    check_tensor("streams", streams, ("tokens", "S", "hidden"), FLOAT_DTYPES)
    if streams.shape[1] == 0 or streams.shape[2] == 0:
        raise ValueError(f"streams must have S and hidden of at least 1; got {list(streams.shape)}")
    return streams.shape


def _check_weights(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, logits: int, parts: int
) -> None:
    _, count, hidden = streams.shape
    check_tensor("fn", fn, (logits, count * hidden), FLOAT_DTYPES, streams.device)
    check_tensor("scale", scale, (parts,), FLOAT_DTYPES, streams.device)
    check_tensor("base", base, (logits,), FLOAT_DTYPES, streams.device)


def _check_norm(streams: Tensor, norm_weight: Tensor | None, norm_eps: float, eps: float) -> None:
    if norm_weight is not None:
        check_tensor("norm_weight", norm_weight, (streams.shape[2],), FLOAT_DTYPES, streams.device)
    check_positive("norm_eps", norm_eps)
    check_positive("eps", eps)
