"""What the sparse models' tests at their released widths share: the prompts, and the verdict."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from transformers import DynamicCache

from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.cases.sparse_mla_reference import assert_within_bound
from testbed.gpu_memory import claimed, release_cached
from testbed.logprobs import random_prompts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = random_prompts((4300, 4100, 3900), VOCAB_SIZE)  # about twice the tokens that top-k keeps
NEW_TOKENS = 128
ON_SGLANG = {"gpu": True, "stock": True, "gpu_gib": 5}
VLLM_GIB = 6
WRITING_GIB = 4

_JUDGED = 1024  # only late tokens leave out enough keys for the selection to show
_EVERY_KEY = 8192
_CHUNK = 512  # of the reference, whose scores would otherwise take 9 to 30 GB a layer


def ask(server):
    """Answers to `PROMPTS`, sent together. No request may have waited for a compilation."""
    compiled = server.kernels()
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        answers = list(clients.map(lambda p: server.complete(p, NEW_TOKENS, True), PROMPTS))
    for length in (1, 3, 16, 17, 300):
        server.complete(PROMPTS[0][-length:], 2)
    assert compiled, "no kernel of ours was compiled at start-up"
    assert server.kernels() == compiled
    return answers


def assert_close(answers, exact, coarse, gib):
    """Takes functions that load two models of `assert_within_bound`, and the memory of the larger.

    Prefill and decode are judged apart, so that neither hides in the other's mean.
    """
    with claimed(gib):
        tables = references(answers, exact, coarse)
    prefilled = [
        replace(a, tokens=[], logprobs=[], prompt_logprobs=a.prompt_logprobs[-_JUDGED:])
        for a in answers
    ]
    decoded = [replace(answer, prompt_logprobs=None) for answer in answers]
    for judged in (prefilled, decoded):
        assert_within_bound(judged, *tables)


def references(answers, exact, coarse):
    coarses = _logprobs_in_chunks(coarse(), answers)
    release_cached()
    model = exact()
    exacts = _logprobs_in_chunks(model, answers)
    for module in model.modules():
        if hasattr(module, "index_topk"):
            module.index_topk = _EVERY_KEY
    return exacts, coarses, _logprobs_in_chunks(model, answers)


@torch.no_grad()
def _logprobs_in_chunks(model, answers):
    tables = []
    for answer in answers:
        kept, logits = DynamicCache(config=model.config.get_text_config()), []
        for ids in torch.tensor([answer.sequence], device=DEVICE).split(_CHUNK, 1):
            logits.append(model(ids, past_key_values=kept, use_cache=True).logits[0])
            torch.cuda.empty_cache()  # the next chunk's scores fit in none of this one's blocks
        tables.append(torch.cat(logits).float().log_softmax(-1).cpu())
    return tables
