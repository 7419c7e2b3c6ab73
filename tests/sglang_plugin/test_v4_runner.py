"""DeepSeek V4's options, config fields, loading and padding, in SGLang's real model runner."""

from types import SimpleNamespace

import pytest
import torch

from testbed.cases import deepseek_v4_reference as reference
from testbed.cases.deepseek_v4 import CONFIG, checkpoint
from testbed.cases.deepseek_v4_weights import random_tensors
from testbed.cases.sparse_mla import folder_of
from testbed.logprobs import reference_logprobs
from testbed.sglang_runner import next_logprobs, with_runner
from tests.sglang_plugin.test_v4 import FLOAT32

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="runs on the CPU platform"),
]

PROMPT = list(range(3, 43))  # every entry is within top-k, so there is no near-tie


def assert_as_transformers(logprobs, folder):
    model = reference.with_engine_rounding(reference.load(folder))
    expected = reference_logprobs(model, PROMPT)[-1:]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_ref"])
def test_fields_that_sglangs_config_class_changes_keep_their_meaning(model_type):
    config = CONFIG | {"rope_theta": 500, "model_type": model_type}
    del config["routed_scaling_factor"]
    logprobs = with_runner(
        folder_of(config, random_tensors(config)), next_logprobs, [PROMPT], flags=FLOAT32
    )
    assert_as_transformers(logprobs, checkpoint(rope_theta=500))


def update_then_reload(runner, broken):
    tensors = list(random_tensors(CONFIG).items())
    for start in range(0, len(tensors), 7):
        runner.model.load_weights(tensors[start : start + 7])
    logprobs = next_logprobs(runner, [PROMPT])
    return logprobs, runner.weight_updater.update_weights_from_disk(str(broken), "auto")


def test_dummy_weights_take_partial_updates_and_only_a_whole_reload():
    tensors = random_tensors(CONFIG)
    del tensors["layers.2.attn.compressor.ape"]
    flags = (*FLOAT32, "--load-format", "dummy")
    logprobs, (is_reloaded, message) = with_runner(
        checkpoint(), update_then_reload, folder_of(CONFIG, tensors), flags=flags
    )
    assert_as_transformers(logprobs, checkpoint())
    assert not is_reloaded
    assert "lacks layers.2.attn.compressor.ape" in message


def bytes_written_by_a_graphs_step(runner):
    """For padding that looks like a running request's token, and then for that token itself."""
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.forward_mode import ForwardMode

    from shared_ops.models.v4.caches import Reach

    next_logprobs(runner, [list(range(128))])
    backend, pool = runner.attn_backend, runner.token_to_kv_pool
    table = runner.req_to_token_pool.req_to_token
    request, position = table[:, 0].argmax()[None], torch.tensor([127])  # it closes both groups
    states = filter(None, pool.compress_state_pools + pool.indexer_compress_state_pools)
    buffers = [
        *(state.kv_score_buffer.kv_score.view(torch.uint8) for state in states),
        *(pool.swa_kv_pool.kv_buffer + pool.c4_kv_pool.kv_buffer + pool.c128_kv_pool.kv_buffer),
        *pool.c4_indexer_kv_pool.index_k_with_scale_buffer,
    ]
    changed = []
    for slot in (torch.tensor([0]), table[request, position]):
        before = [buffer.clone() for buffer in buffers]
        backend.warm_up(runner.model)
        batch = SimpleNamespace(
            forward_mode=ForwardMode.DECODE,
            req_pool_indices=request,
            out_cache_loc=slot,
            positions=position,
        )
        backend.init_forward_metadata_in_graph(batch)
        with forward_context(ForwardContext(attn_backend=backend)), torch.inference_mode():
            for layer in runner.model.layers.values():
                layer.attn(torch.randn(1, layer.attn.hidden), Reach.of(position, 128, [4, 128]))
        changed.append([not torch.equal(*pair) for pair in zip(before, buffers, strict=True)])
    return changed


def test_padding_and_the_warm_up_write_no_cache():
    flags = (*FLOAT32, "--kv-cache-dtype", "fp8_e4m3")
    by_padding, by_a_token = with_runner(checkpoint(), bytes_written_by_a_graphs_step, flags=flags)
    assert not any(by_padding)
    assert all(by_a_token)


def test_the_platform_chooses_our_backend_and_a_window_pool_that_holds_a_prefill(resolve):
    args = resolve(checkpoint())
    assert (args.attention_backend, args.kv_cache_dtype) == ("twinhull_sparse_mla", "auto")
    assert args.swa_full_tokens_ratio * args.max_total_tokens > 2 * args.chunked_prefill_size


@pytest.mark.parametrize(
    "flags",
    [
        ("--speculative-algorithm", "EAGLE"),
        ("--enable-hierarchical-cache",),
        ("--disaggregation-mode", "prefill"),
        ("--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "o_proj"),
        ("--enable-deterministic-inference",),
        ("--dcp-size", 2, "--tp-size", 2),
        ("--attn-dp-size", 2, "--tp-size", 2),
        ("--moe-runner-backend", "marlin"),
        ("--dsv4-attn-backend", "trtllm"),
        ("--quantization", "fp8"),
        ("--tp-size", 4),
        ("--page-size", 64),
    ],
    ids=lambda flags: flags[0],
)
def test_what_has_not_been_tested_is_refused_by_name(resolve, flags):
    with pytest.raises(ValueError, match=f"twinhull: .* does not support.* {flags[0]}"):
        resolve(checkpoint(), *flags)


def test_another_layout_of_the_pool_is_refused(resolve, monkeypatch):
    monkeypatch.setenv("SGLANG_OPT_USE_ONLINE_COMPRESS", "1")
    with pytest.raises(ValueError, match="does not support SGLANG_OPT_USE_ONLINE_COMPRESS"):
        resolve(checkpoint())
