"""What the sparse models' tests at their released widths share: the prompts, and the verdict."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from filelock import FileLock
from transformers import DynamicCache

from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.cases.sparse_mla_reference import assert_within_bound
from testbed.folders import kept_folder
from testbed.logprobs import random_prompts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = random_prompts((4300, 4100, 3900), VOCAB_SIZE)  # about twice the tokens that top-k keeps
NEW_TOKENS = 128

_JUDGED = 1024  # only late tokens leave out enough keys for the selection to show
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


def assert_close(answers, exact, coarse, dense):
    """Takes functions that load the models of `assert_within_bound`.

    Prefill and decode are judged apart, so that neither hides in the other's mean.
    """
    # Each takes up to 10 GB of the GPU, so one runs at a time for each family.
    with FileLock(kept_folder("references") / exact.__module__):
        references = [logprobs_in_chunks(load(), answers) for load in (exact, coarse, dense)]
        gc.collect()
        torch.cuda.empty_cache()
    prefilled = [
        replace(a, tokens=[], logprobs=[], prompt_logprobs=a.prompt_logprobs[-_JUDGED:])
        for a in answers
    ]
    decoded = [replace(answer, prompt_logprobs=None) for answer in answers]
    for judged in (prefilled, decoded):
        assert_within_bound(judged, *references)


@torch.no_grad()
def logprobs_in_chunks(model, answers, chunk=_CHUNK):
    gc.collect()  # the model before, which its hooks keep in a cycle
    tables = []
    for answer in answers:
        kept = DynamicCache(config=model.config.get_text_config())
        chunks = torch.tensor([answer.sequence], device=DEVICE).split(chunk, 1)
        logits = [model(ids, past_key_values=kept, use_cache=True).logits[0] for ids in chunks]
        tables.append(torch.cat(logits).float().log_softmax(-1).cpu())
    return tables
