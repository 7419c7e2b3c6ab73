"""The inputs of sparse MLA in plain PyTorch."""

import torch

from shared_ops.latent_inputs.call import LatentCall
from shared_ops.rope.reference import norm_and_rope
from shared_ops.runtime.torch_helpers import rms_norm, row_pieces
from shared_ops.sparse_mla.reference import write_cache


def prepare_latent_inputs(call: LatentCall) -> None:
    _, nope, latent = call.key_weights.shape
    key_weights = call.key_weights.float()
    for some in row_pieces(len(call.q), call.out[0].numel()):
        q, rows, positions = call.q[some], call.rows[some, None], call.positions[some]
        call.out[some, :, :latent] = torch.einsum(
            "thn,hnl->thl", q[..., :nope].float(), key_weights
        )
        call.out[some, :, latent:] = norm_and_rope(q[..., nope:], positions, call.rope)
        normed = rms_norm(rows[:, 0, :latent], call.norm_weight, call.norm_eps).to(q.dtype)
        turned = norm_and_rope(rows[..., latent:], positions, call.rope)[:, 0].to(q.dtype)
        write_cache(normed, turned, call.kv, call.kv_format, call.slots[some])
