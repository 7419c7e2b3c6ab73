"""The `triton` backend for the inputs of sparse MLA."""

from functools import cache

from shared_ops.formats.addressing import kernel_cache
from shared_ops.latent_inputs import tuning
from shared_ops.latent_inputs.call import LatentCall
from shared_ops.latent_inputs.kernels.prepare import Heads, prepare_latent_inputs_kernel
from shared_ops.rope.portable import kernel_steps
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.launch import Launcher


@cache
def _launcher(heads: int, nope: int, latent: int, pairs: int) -> Launcher:
    shapes = {"HEADS": heads, "NOPE": nope, "LATENT": latent, "PAIRS": pairs}
    return Launcher(prepare_latent_inputs_kernel, **shapes, **tuning.TILE)


def prepare_latent_inputs(call: LatentCall) -> None:
    q, rows, positions = map(dense_rows, (call.q, call.rows, call.positions))
    weights, out, tokens = call.key_weights, call.out, len(q)
    tiles = cdiv(tokens, tuning.TILE["BLOCK_T"]) * cdiv(out.shape[2], tuning.TILE["BLOCK_N"])
    _launcher(*weights.shape, call.rope.pairs)(
        (tokens + tiles * len(weights),),
        Heads(q, *q.stride()[:2]), weights, *weights.stride(), Heads(out, *out.stride()[:2]),
        rows, rows.stride(0), rows.new_empty(rows.shape),
        kernel_cache(call.kv, call.kv_format, call.slots[:, None]),
        dense_rows(call.norm_weight), call.norm_eps, positions, kernel_steps(call.rope), tokens,
    )  # fmt: skip
