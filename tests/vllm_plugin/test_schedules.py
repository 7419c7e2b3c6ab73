"""Seeded random schedules, step by step, through real vLLM on the CPU in float32.

Requests share prefixes around every boundary, continue each other's answers, and are aborted and
preempted. Every free block holds NaN.
"""

import random
from collections import Counter

import pytest
import torch

from testbed import logprobs
from testbed.cases import deepseek_v4, glm53, glm53_reference, jet_nemotron, sparse_mla
from testbed.cases import deepseek_v4_reference as v4_reference
from testbed.cases import sparse_mla_reference as sparse_reference
from testbed.cases.jet_formulas import model_logprobs
from testbed.vllm_engine import ON_GPU, Engine

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.skipif(ON_GPU, reason="fp32")]

SEEDS, REQUESTS, BUDGET = 6, 10, 320
GLM_5 = "glm_moe_dsa"


def _poison(worker, blocks):
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        caches = getattr(layer, "kv_cache", ())
        for cache in [caches] if torch.is_tensor(caches) else caches:
            cache[blocks] = torch.nan if cache.is_floating_point() else 0xFF


def _request(rng, known, page):
    from vllm import SamplingParams

    source, unit = rng.choice([known[0], *known[-3:]]), rng.choice([1, 4, 64, page, page])
    edge = unit * rng.randint(1, max(len(source) // unit, 1)) + rng.choice([-1, 0, 0, 1, 1, 2, 5])
    prompt = source[: rng.choice([max(edge, 1), len(source)])]
    prompt += rng.choices(range(sparse_mla.VOCAB_SIZE), k=rng.choice([0, 0, 1, 5]))
    n, most = rng.choice([1, 1, 2]), rng.choice([1, 3, 6, 14])
    fixed = {"seed": 0, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    return prompt, SamplingParams(n=n, temperature=n - 1, max_tokens=most, **fixed)


def _run_schedule(llm, seed, text):
    """The last that each request answered, finished or not."""
    rng, engine, known, latest = random.Random(seed), llm.llm_engine, [text], {}
    scheduler = engine.engine_core.engine_core.scheduler
    scheduler.needs_kv_cache_zeroing = False  # which would wipe the NaN
    pool, waiting = scheduler.kv_cache_manager.block_pool, [*map(str, range(REQUESTS))]
    while waiting or engine.has_unfinished_requests():
        while waiting and rng.random() < 0.4:
            prompt, params = _request(rng, known, scheduler.block_size)
            engine.add_request(waiting.pop(), {"prompt_token_ids": prompt}, params)
            known.append(prompt)
        if rng.random() < 0.1:
            engine.abort_request([str(rng.randrange(REQUESTS))])
        if rng.random() < 0.08:
            llm.reset_prefix_cache(reset_running_requests=True)
        free = [b.block_id for b in pool.blocks[1:] if not (b.ref_cnt or b.block_hash)]
        llm.collective_rpc(_poison, args=(free,))
        scheduler.max_num_scheduled_tokens = rng.choice([3, 47, 64, 257, BUDGET, BUDGET])
        for output in engine.step():
            prompt, hit = output.prompt_token_ids, output.num_cached_tokens
            for choice in output.outputs:
                tokens = list(choice.token_ids)
                scores = [row[t].logprob for t, row in zip(tokens, choice.logprobs, strict=True)]
                answer = logprobs.Answer(prompt, tokens, scores, cached_tokens=hit)
                latest[output.request_id, choice.index] = answer
                known += [answer.sequence] * choice.finished()
    return [answer for answer in latest.values() if answer.tokens]


def _errors_before_a_near_tie(model, answer):
    if model is None:  # Jet-Nemotron, which selects no keys
        return logprobs.logprob_errors(answer, model_logprobs(jet_nemotron.TINY, answer.sequence))
    model.unsettled = unsettled = []
    table = logprobs.reference_logprobs(model, answer.sequence)
    model.unsettled = None
    is_settled = torch.stack(unsettled).any(0).cumsum(0) == 0
    return logprobs.logprob_errors(answer, table)[is_settled[len(answer.prompt) - 1 : -1]]


def _case(family):
    """A checkpoint, a text to cut prompts from, its reference, and how many blocks to have."""
    if family == "jet":
        return jet_nemotron.TINY, jet_nemotron.PROMPTS[-1], None, 30
    if family == "v4":
        return deepseek_v4.checkpoint(), v4_reference.prompts()[0], v4_reference.model(), 220
    if family == "glm53":
        return glm53.checkpoint(), glm53_reference.prompts()[0], glm53_reference.model(), 14
    text, model = sparse_reference.prompts(family)[0], sparse_reference.model(family)
    return sparse_mla.checkpoint(family), text, model, 9


@pytest.mark.parametrize("family", ["v4", "glm53", "jet", GLM_5])
def test_no_schedule_changes_an_answer(family):
    folder, text, model, blocks = _case(family)
    options = {"num_gpu_blocks_override": blocks, "max_num_batched_tokens": BUDGET}
    with Engine(folder, max_model_len=500, language_model_only=True, **options) as engine:
        seen = Counter()
        for seed in range(SEEDS):
            for answer in engine.call(_run_schedule, seed, text):
                errors = _errors_before_a_near_tie(model, answer)
                assert (errors <= 1e-3).all(), f"seed {seed}, {len(answer.prompt)} tokens: {errors}"
                seen["after a hit" if answer.cached_tokens else "cold"] += len(errors)
        print(seen)
        assert min(seen["after a hit"], seen["cold"]) > 20
        assert engine.counter("vllm:num_preemptions")
        assert engine.usage()
