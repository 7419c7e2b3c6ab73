"""Index pages are interchangeable with those of SGLang's own indexer on CUDA."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import TOPK, checkpoint
from testbed.sglang_runner import with_runner
from tests.sglang_plugin.test_sparse_mla import BACKEND, FLOAT32

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU"),
]

PAGE, KEYS = 64, 192
UNFUSED = "SGLANG_DISABLE_DSA_INDEXER_FUSION"


def stock_rotation(config, is_neox_style):
    """SGLang's own rule as CUDA has it, with the butterfly in place of its kernel."""
    from sglang.srt.layers.attention.dsa import dsa_indexer

    stock = SimpleNamespace(
        skip_rope=False,
        use_aiter_fused_fp8_writer=False,
        apply_hadamard=getattr(config, "index_apply_hadamard", True),
        fused_indexer_hadamard=is_neox_style,
    )

    def rotate(x):
        with patch.multiple(dsa_indexer, _is_cuda=True, rotate_activation=reference.butterfly):
            fuses = dsa_indexer.Indexer._can_use_dsa_indexer_fusion(stock, config, is_neox_style)
            stock.use_dsa_indexer_fusion = fuses
            return dsa_indexer.Indexer._maybe_rotate(stock, x)

    return rotate


def stock_pages(k):
    """A page holds its keys' e4m3 bytes, then their float32 scales."""
    scales = k.abs().amax(-1, keepdim=True) / 448
    parts = (k / scales).to(torch.float8_e4m3fn), scales
    return torch.cat([part.view(torch.uint8).view(len(k) // PAGE, -1) for part in parts], 1)


@torch.no_grad()
def share_of_the_right_keys(runner):
    """Of one decoded token's selection, after a prompt whose pages came from a stock server."""
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.forward_mode import ForwardMode

    torch.manual_seed(0)
    indexer, config = runner.model.model.layers[0].self_attn.indexer, runner.model_config.hf_config
    x, q_lora = torch.randn(KEYS + 1, config.hidden_size), torch.randn(KEYS + 1, config.q_lora_rank)
    positions = torch.arange(KEYS + 1)
    q, k = indexer.wq_b(q_lora)[0].unflatten(1, (-1, 128)), indexer.k_norm(indexer.wk(x)[0])
    q[..., :64], k[:, None, :64] = indexer.rotary_emb(positions, q[..., :64], k[:, None, :64])
    exact = (indexer.weights_proj(x)[0][-1] @ (q[-1] @ k.T).relu()).topk(TOPK).indices

    rotate = stock_rotation(config, indexer.rotary_emb.is_neox_style)
    runner.token_to_kv_pool.get_index_k_with_scale_buffer(0)[1:4] = stock_pages(rotate(k[:-1]))
    runner.req_to_token_pool.req_to_token[1, : KEYS + 1] = PAGE + positions
    batch = SimpleNamespace(
        forward_mode=ForwardMode.DECODE,
        req_pool_indices=torch.tensor([1]),
        seq_lens=positions[-1:] + 1,
        seq_lens_cpu=positions[-1:] + 1,
        positions=positions[-1:],
        out_cache_loc=PAGE + positions[-1:],
    )
    runner.attn_backend.init_forward_metadata(batch)
    with forward_context(ForwardContext(attn_backend=runner.attn_backend)):
        slots = indexer(x[-1:], q_lora[-1:], positions[-1:], batch, 0)
    return indexer.glue.rotates, float(torch.isin(slots[0] - PAGE, exact).float().mean())


@pytest.mark.parametrize(
    ("family", "changes", "env", "rotates"),
    [
        ("deepseek_v32", {}, {}, True),
        ("deepseek_v32", {"index_apply_hadamard": False}, {}, False),
        ("glm_moe_dsa", {}, {}, False),
        ("glm_moe_dsa", {}, {UNFUSED: "1"}, True),
    ],
)
def test_the_right_keys_are_selected_from_stock_pages(family, changes, env, rotates):
    folder, flags = checkpoint(family, **changes), (*BACKEND, *FLOAT32)
    rotated, share = with_runner(folder, share_of_the_right_keys, flags=flags, env=env)
    assert rotated == rotates
    assert share >= 0.9  # fp8 swaps near-ties; unrelated keys would share a sixth


def dtype_stated_to_peers(runner):
    """Also checks that SGLang's decode server then rejects a peer that states the bare dtype."""
    from sglang.srt.disaggregation.common import conn

    from sglang_plugin.compat.pages import tell_peers_our_format

    args = SimpleNamespace(kv_cache_dtype_str="auto", page_size=PAGE)
    tell_peers_our_format.wrapper(lambda *_: None, None, args)
    decoder = SimpleNamespace(prefill_info_table={}, kv_args=args, supported_versions=None)
    decoder.kv_cache_dtype_str = args.kv_cache_dtype_str
    reply = Mock(
        status_code=200, json=lambda: vars(conn.PrefillServerInfo(1, 1, 1, 1, PAGE, "auto", True))
    )
    with (
        patch.object(conn.requests, "get", return_value=reply),
        patch.object(conn, "negotiate_versions", return_value=(1, 1)),
        pytest.raises(RuntimeError, match="KV cache dtype mismatch"),
    ):
        conn.CommonKVManager.try_ensure_parallel_info(decoder, "127.0.0.1")
    return args.kv_cache_dtype_str


@pytest.mark.parametrize(("env", "keys"), [({}, "unrotated"), ({UNFUSED: "1"}, "rotated")])
def test_a_peer_must_state_our_page_format(env, keys):
    folder, flags = checkpoint("glm_moe_dsa"), (*BACKEND, *FLOAT32)
    stated = with_runner(folder, dtype_stated_to_peers, flags=flags, env=env)
    assert stated == f"auto (twinhull_{keys})"
