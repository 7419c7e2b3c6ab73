"""Calls of `prepare_latent_inputs`, and their check against its steps in float64."""

import torch

from shared_ops import prepare_latent_inputs
from shared_ops.formats import FORMATS
from tests.shared_ops.rope.problems import assert_rounded, exact_norm, exact_rope, rope_tables
from tests.support.tensors import Guarded

PAGE = 4


def problem(device, tokens=3, heads=2, nope=64, pairs=32, dtype=torch.float32, kv_format="plain"):
    """With an engine's views: of one projection, of `kv_b_proj`, and of pages that lie apart."""
    stored, width, pages = FORMATS[kv_format], 512 + 2 * pairs, tokens // PAGE + 2
    with torch.device(device):
        kv = torch.zeros(pages, 2, PAGE, stored.row_size or width, dtype=stored.dtype or dtype)
        kv_b_proj = torch.randn(heads, nope + 8, 512) * nope**-0.5
        return {
            "q": torch.randn(tokens, heads, nope + 2 * pairs).to(dtype),
            "key_weights": kv_b_proj.to(dtype)[:, :nope],
            "rows": (3 * torch.randn(tokens, 16 + width)).to(dtype)[:, 16:],
            "positions": torch.randint(50, (tokens,)),
            "rope": rope_tables(50, pairs, device) if pairs else None,
            "kv": kv[:, 0],
            "slots": torch.randperm(pages * PAGE)[:tokens],
            "norm_weight": torch.randn(512).to(dtype),
            "norm_eps": 0.5,
            "kv_format": kv_format,
        }


def assert_prepares(call, backend=None):
    q, rows, kv, slots = (call[name] for name in ("q", "rows", "kv", "slots"))
    nope, stored = call["key_weights"].shape[1], FORMATS[call["kv_format"]]
    out = Guarded((*q.shape[:2], rows.shape[1]), q.dtype, q.device, gap=8)
    prepare_latent_inputs(**call, out=out.tensor, backend=backend)
    out.assert_intact()

    absorbed = torch.einsum("thn,hnl->thl", q[..., :nope].double(), call["key_weights"].double())
    normed = exact_norm(rows[:, :512], call["norm_weight"], call["norm_eps"])
    exact = torch.cat([absorbed, q[..., nope:]], -1), torch.cat([normed, rows[:, 512:]], -1)
    if call["rope"]:
        exact = [exact_rope(x, call["positions"], call["rope"]) for x in exact]
    assert_rounded(out.tensor, exact[0])

    kept = (slots >= 0) & (slots < len(kv) * PAGE)
    where = slots[kept] // PAGE, slots[kept] % PAGE
    found = stored.read(kv, *where)[:, : rows.shape[1]]
    if stored.scale_group:  # half a step of e4m3, after the rounding to the model's dtype
        torch.testing.assert_close(found.double(), exact[1][kept], rtol=2**-4 + 2**-7, atol=1e-3)
    else:
        assert_rounded(found.to(q.dtype), exact[1][kept])
    assert kv.any(-1).sum() == kept.sum(), "a row was written that no token names"
