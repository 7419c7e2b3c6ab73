"""Sparse-MLA checkpoints on vLLM's stock CUDA platform, on our kernels and in CUDA graphs."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import VOCAB_SIZE, checkpoint
from testbed.gpu_memory import claimed
from testbed.logprobs import random_prompts
from testbed.vllm_engine import Engine, serve
from tests.support.older_gpu import KERNEL_BACKENDS
from tests.vllm_plugin.test_sparse_mla import BACKEND, OPERATORS

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

# Seven requests, so that a graph is replayed with padding.
PROMPTS = random_prompts((300, 257, 190, 150, 70, 64, 28), VOCAB_SIZE)
NEW_TOKENS = 64
CHUNK = 128
OPTIONS = {"attention_backend": BACKEND, "max_num_batched_tokens": CHUNK}


def assert_ran_on_kernels(usage):
    assert {operator for operator, _ in usage} >= set(OPERATORS)
    assert {backend for _, backend in usage} <= KERNEL_BACKENDS


def assert_ran_in_graphs(engine):
    assert_ran_on_kernels(engine.usage())
    assert "Graph capturing finished" in engine.log()


def check(engine, family, prompts=PROMPTS, **arithmetic):
    """Prefill and decode are judged apart, so that neither hides in the other's mean."""
    compiled = engine.kernels()
    reference.assert_close(family, engine.generate(prompts, 1), **arithmetic)
    decoded = engine.generate(prompts, NEW_TOKENS, prompt_logprobs=False)
    reference.assert_close(family, decoded, **arithmetic)
    assert engine.kernels() == compiled
    assert_ran_in_graphs(engine)


@pytest.mark.parametrize(
    ("family", "cache_dtype"), [("deepseek_v32", "auto"), ("glm_moe_dsa", "fp8_ds_mla")]
)
def test_vllm_serve(family, cache_dtype):
    flags = ["--attention-backend", BACKEND, "--kv-cache-dtype", cache_dtype]
    flags += ["--max-num-batched-tokens", CHUNK]
    unforked = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # as a user's server is
    with (
        serve(checkpoint(family), *flags, env=unforked) as server,
        ThreadPoolExecutor(len(PROMPTS)) as clients,
    ):
        first = list(clients.map(lambda p: server.complete(p, 1, prompt_logprobs=True), PROMPTS))
        again = list(clients.map(lambda p: server.complete(p, NEW_TOKENS), PROMPTS))
        assert_ran_in_graphs(server)
        assert server.stop()
    assert again[0].cached_tokens == 256
    for answers in (first, again):
        reference.assert_close(family, answers, fp8_cache=cache_dtype != "auto")


def test_block_fp8_weights():
    family = "deepseek_v32"
    with Engine(checkpoint(family, block_fp8=True), **OPTIONS) as engine:
        check(engine, family, fp8_inputs=True, factor=1.3)


def test_torch_compile():
    family = "glm_moe_dsa"
    with Engine(checkpoint(family), env={"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}, **OPTIONS) as engine:
        check(engine, family)
        assert "torch.compile" in engine.log()


def test_whole_graphs_for_mixed_batches_in_float16():
    family, graphs = "glm_moe_dsa", {"cudagraph_mode": "FULL"}
    options = {"compilation_config": graphs, "dtype": "float16", "block_size": 16}
    with Engine(checkpoint(family), **OPTIONS | options) as engine:
        check(engine, family, dtype=torch.float16)


def test_the_real_top_k_and_head_counts():
    family = "deepseek_v32"
    sizes = {"index_topk": 2048, "index_n_heads": 32}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    options = {"max_model_len": 16384, "max_num_batched_tokens": 2048, "gpu_gib": 3}
    with Engine(checkpoint(family, **sizes), **OPTIONS | options) as engine:
        (answer,) = engine.generate(random_prompts([4200], VOCAB_SIZE), 256)
        assert_ran_in_graphs(engine)
    # Only late tokens leave out enough keys for the selection to show.
    with claimed(9):
        for judged in (answer.prompt_logprobs[-1024:], None):
            reference.assert_close(family, [replace(answer, prompt_logprobs=judged)], **sizes)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "float32"}, "16-bit"),
        ({"env": {"TWINHULL_BACKEND": "reference"}}, "is reference"),
    ],
    ids=["float32", "asked"],
)
def test_the_reference_operators_run_without_graphs(options, reason):
    family = "glm_moe_dsa"
    with Engine(checkpoint(family), **OPTIONS | options) as engine:
        if "dtype" in options:
            for answer in engine.generate(reference.prompts(family), reference.NEW_TOKENS):
                reference.assert_matches(family, answer)
        else:
            reference.assert_close(family, engine.generate(PROMPTS, 8))
        assert ("sparse_mla_attention", "reference") in engine.usage()
        assert re.search(f"without CUDA graphs: .*{reason}", engine.log())


def hide_deep_gemm():
    from vllm.utils import deep_gemm

    deep_gemm.has_deep_gemm = lambda: False


def test_chosen_where_vllm_has_no_indexer():
    family = "glm_moe_dsa"
    with Engine(checkpoint(family), setup=hide_deep_gemm) as engine:
        check(engine, family)
        assert f"using --attention-backend {BACKEND}, because" in engine.log()


def test_batch_invariance():
    environment = {"VLLM_BATCH_INVARIANT": "1"}
    with Engine(checkpoint("deepseek_v32"), env=environment, **OPTIONS) as engine:
        together = engine.generate(PROMPTS, 16)[0]
        (alone,) = engine.generate(PROMPTS[:1], 16)
        assert_ran_on_kernels(engine.usage())
    assert torch.tensor(alone.logprobs).isfinite().all()
    assert alone == together
