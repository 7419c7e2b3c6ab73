"""The operators of GLM-5.3 and DeepSeek V4 against those models' modules in transformers."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.glm5_next import modeling_glm5_next as glm

import shared_ops as ops
from shared_ops.dense import recurrent, routing
from shared_ops.dense.experts import swiglu_experts
from shared_ops.jet import SequenceBatch

HIDDEN = 32
each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def config():
    sizes = {"hidden_size": HIDDEN, "q_lora_rank": 8, "index_n_heads": 2, "vocab_size": 11}
    experts = {"n_routed_experts": 8, "moe_intermediate_size": 16, "swiglu_limit": 1.5}
    return DeepseekV4Config(**sizes, **experts)


def randomized(module, device="cpu"):
    for parameter in module.parameters():
        parameter.normal_(std=1.0 if parameter.ndim == 1 else 0.3)
    return module.to(device)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def rope_of(rotary, x, length):
    cos, sin = rotary(x, torch.arange(length, device=x.device)[None], layer_type="compress")
    return cos[0], sin[0]


def pooled_in_two_steps(values, scores, bias, cut, backend, **options):
    """The first step is the reference's, which spares the interpreter most of a long group."""
    memory = values.new_full((2, 1, 2 * len(bias), values.shape[1]), torch.nan)
    positions = torch.arange(len(values), device=values.device)
    state, entries = ops.PoolState(*memory, positions[:1, None]), []
    for rows, name in ((slice(cut), "reference"), (slice(cut, None), backend)):
        batch = positions[rows], 0 * positions[rows]
        inputs = values[rows], scores[rows], bias
        entries.append(ops.gated_pool(*inputs, state, *batch, **options, backend=name))
    return torch.cat(entries)[len(bias) - 1 :: len(bias)]


@each_backend
@pytest.mark.parametrize(("ratio", "tokens"), [(4, 17), (128, 257)])
def test_v4s_compressors(device, backend, config, ratio, tokens):
    module = v4.DeepseekV4CSACompressor if ratio == 4 else v4.DeepseekV4HCACompressor
    module, x = randomized(module(config), device), torch.randn(tokens, HIDDEN, device=device)
    expected, _ = module(
        x[None], x[None, :, :8], torch.arange(tokens, device=device)[None], None, 0
    )
    entries = pooled_in_two_steps(
        module.kv_proj(x), module.gate_proj(x), module.position_bias, tokens - 11, backend,
        overlap=ratio == 4, norm_weight=module.kv_norm.weight, norm_eps=config.rms_norm_eps,
        rope=rope_of(module.rotary_emb, x, tokens),
    )  # fmt: skip
    assert_close(entries, expected[0, 0])


@each_backend
def test_glms_pools_and_their_tokens(device, backend):
    keys, gates = torch.randn(2, 14, 128, device=device)
    ape, real = torch.randn(4, 128, device=device), torch.ones(1, 14, device=device).bool()
    indexer = SimpleNamespace(head_dim=128, index_kpool=4, index_kpool_compress_ape=ape)
    packed = torch.cat([keys[None], gates[None], real[..., None]], 2)
    expected, members, _ = glm.Glm5NextTextIndexer.get_pooled_states(indexer, packed)
    assert_close(pooled_in_two_steps(keys, gates, ape, 6, backend), expected[0])

    positions = torch.arange(14, device=device)
    pools = torch.where(positions >= 7, 1, -1)[:, None].int()
    chosen = members[:, pools[:, 0]].masked_fill(pools < 0, -1)
    visible = (positions[:, None] >= positions)[None]
    expected = glm.Glm5NextTextIndexer.append_visible_tail(indexer, chosen, visible, real)
    tokens = ops.pools_to_tokens(pools, positions, 4, backend=backend)
    assert torch.equal(tokens.sort().values.long(), expected[0].sort().values)


@each_backend
@pytest.mark.parametrize("kind", [v4.DeepseekV4HyperConnection, glm.Glm5NextTextHyperConnection])
def test_mhc(device, backend, config, kind):
    module, norm = (randomized(m, device) for m in (kind(config), v4.DeepseekV4RMSNorm(HIDDEN)))
    streams = torch.randn(2, 4, HIDDEN, device=device)
    post, comb, x = (result[0] for result in module(streams[None]))
    weights = module.fn, module.scale, module.base
    results = ops.mhc_pre(streams, *weights, norm_weight=norm.weight, backend=backend)
    assert_close(results, (norm(x), post, comb))


@each_backend
def test_v4s_layer_around_its_sublayers_and_its_head(device, backend, config):
    first, second = (randomized(v4.DeepseekV4HyperConnection(config), device) for _ in range(2))
    head = randomized(v4.DeepseekV4HyperHead(config), device)
    layer = SimpleNamespace(
        attn_hc=first, input_layernorm=torch.sin, self_attn=lambda x: (x, None),
        ffn_hc=second, post_attention_layernorm=torch.sin, mlp=lambda x, input_ids: x,
    )  # fmt: skip
    streams = torch.randn(2, 4, HIDDEN, device=device)
    expected = head(inspect.unwrap(v4.DeepseekV4DecoderLayer.forward)(layer, streams[None]))[0]
    for module in (first, second):
        x, post, comb = ops.mhc_pre(streams, module.fn, module.scale, module.base, backend=backend)
        streams = ops.mhc_post(x.sin(), streams, post, comb, backend=backend)
    weights = head.hc_fn, head.hc_scale, head.hc_base
    assert_close(ops.mhc_head(streams, *weights, backend=backend), expected)


@each_backend
def test_v4s_query_norm_rope_and_its_inverse(device, backend, config):
    q, positions = torch.randn(5, 2, 512, device=device), torch.arange(5, device=device) * 40
    rope = rope_of(v4.DeepseekV4RotaryEmbedding(config), q, 200)
    cos, sin = (table[positions] for table in rope)
    expected = v4.apply_rotary_pos_emb(v4.DeepseekV4UnweightedRMSNorm()(q), cos, sin)
    assert_close(ops.apply_rope(q, positions, rope, norm_eps=1e-6, backend=backend), expected)
    expected = v4.apply_rotary_pos_emb(q, cos, -sin)
    assert_close(ops.apply_rope(q, positions, rope, inverse=True, backend=backend), expected)


@pytest.mark.parametrize("hashed", [False, True])
def test_v4s_routers_and_clamped_experts(config, hashed):
    x, token_ids = torch.randn(9, HIDDEN), torch.randint(11, (9,))
    scale = {"scale": config.routed_scaling_factor}
    if hashed:
        router = randomized(v4.DeepseekV4HashRouter(config))
        router.tid2eid.random_(8)
        logits, *expected = router(x, token_ids)
        weights, ids = routing.hash_routing(logits, token_ids, router.tid2eid, **scale)
    else:
        router = randomized(v4.DeepseekV4TopKRouter(config))
        bias = router.e_score_correction_bias.normal_()
        logits, *expected = router(x)
        weights, ids = routing.sqrt_softplus_routing(logits, router.top_k, bias, **scale)
    experts = randomized(v4.DeepseekV4Experts(config))
    expected = experts(x, expected[1], expected[0])
    call = x, experts.gate_up_proj, experts.down_proj, ids, weights
    assert_close(swiglu_experts(*call, limit=config.swiglu_limit), expected)
    assert_close(ops.routed_experts(*call, limit=config.swiglu_limit), expected)
    assert (swiglu_experts(*call) - expected).abs().max() > 0.1


def test_glms_linear_attention():
    x, taps = torch.randn(40, 3 * 2 * 8), torch.randn(3 * 2 * 8, 4)
    g, beta, gate = -5 * torch.rand(40, 2, 8), torch.rand(40, 2), torch.randn(40, 2, 8)
    norm = randomized(glm.Glm5NextTextRMSNormGated(8))
    mixed = glm.causal_conv1d_fn(x.T[None], taps, activation="silu").mT
    q, k, v = mixed.unflatten(2, (3, 2, 8)).unbind(2)
    out, final = glm.recurrent_kimi_delta_attention(
        q, k, v, g[None], beta[None], None, True, use_qk_l2norm_in_kernel=True
    )
    expected = norm(out[0], gate)

    windows, states = torch.full((1, 48, 3), torch.nan), torch.full((1, 2, 8, 8), torch.nan)
    for start, end in ((0, 2), (2, 39), (39, 40)):
        rows = slice(start, end)
        batch = SequenceBatch(*map(torch.tensor, ([0, end - start], [0], [start > 0])))
        q, k, v = recurrent.causal_conv(x[rows], taps, windows, batch).view(-1, 3, 2, 8).unbind(1)
        out = recurrent.channel_delta_rule(q, k, v, g[rows], beta[rows], states, batch)
        assert_close(
            recurrent.sigmoid_gated_norm(out, gate[rows], norm.weight, 1e-6), expected[rows]
        )
    assert_close(states, final.mT)
