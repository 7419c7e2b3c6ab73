"""Tiny sparse-MLA checkpoints whose MTP layer drafts well, but only if its attention works.

Speculation gives the right tokens whatever the drafts are, so a test must count the accepted ones.
This MTP layer is a copy of the model's first layer, whose attention decides most of the answer.
"""

from functools import cache, partial

import torch

from testbed import logprobs
from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import CONFIGS, VOCAB_SIZE, folder_of
from testbed.cases.sparse_mla_weights import random_tensors

DRAFTS = 3
NEW_TOKENS = 20
PROMPT_LENGTHS = (120, 55)  # past top-k, and each crosses a page while it is verified
BATCH = logprobs.random_prompts((130, 110, 90, 60, 40), VOCAB_SIZE)  # which pads a CUDA graph
# Of three drafts, a first step that works gets at most a third accepted by itself.
ACCEPTED_SHARES = (1 / 3, 1)

_TWO_LAYERS = {"num_hidden_layers": 2, "first_k_dense_replace": 0, "num_nextn_predict_layers": 1}
_SHARING = {"index_topk_pattern": "FS", "index_share_for_mtp_iteration": True}
_SECOND_LAYER_GAIN = 2**-5


@cache
def checkpoint(family, hidden_size=None):
    """GLM's second layer shares a top-k, and so do the steps of its MTP layer."""
    config = CONFIGS[family] | _TWO_LAYERS | (_SHARING if family == "glm_moe_dsa" else {})
    config["hidden_size"] = hidden_size or config["hidden_size"]
    tensors = random_tensors(config, attention_gain=4)
    if config.get("index_share_for_mtp_iteration"):
        _make_neighbours_select_alike(tensors)
    for name, tensor in list(tensors.items()):
        if name.startswith("model.layers.0."):
            tensors[name.replace(".0.", ".2.", 1)] = tensor.clone()
        elif name.startswith("model.layers.1.") and ("o_proj" in name or "down_proj" in name):
            tensor *= _SECOND_LAYER_GAIN
    hidden, draft = config["hidden_size"], "model.layers.2"
    tensors[f"{draft}.eh_proj.weight"] = torch.eye(hidden, 2 * hidden).bfloat16()
    tensors[f"{draft}.enorm.weight"].fill_(1)
    tensors[f"{draft}.shared_head.norm.weight"] = tensors["model.norm.weight"].clone()
    return folder_of(config, tensors)


def _make_neighbours_select_alike(tensors):
    """As in a trained model: the first indexer's queries read only one constant channel."""
    attention = "model.layers.0.self_attn"
    tensors["model.embed_tokens.weight"][:, 0] = 2
    for module in ("indexer.wq_b", "indexer.weights_proj"):
        tensors[f"{attention}.{module}.weight"][:, 1:] = 0
        tensors[f"{attention}.{module}.weight"] *= 8
    query = tensors[f"{attention}.q_a_proj.weight"]
    query[0] = 0
    query[0, 0] = 1


@cache
def _model(family, dtype=torch.float32, fp8_cache=False, hidden_size=None, **changes):
    loaded = reference.load(checkpoint(family, hidden_size), dtype, **changes)
    return reference.with_engine_rounding(loaded, fp8_cache)


@cache
def prompts(family):
    return [reference.settled_prompt(_model(family), n, NEW_TOKENS) for n in PROMPT_LENGTHS]


def repeating_prompt():
    """DeepSeek V3.2 repeats a pair of tokens after it, and then one, so n-grams can draft."""
    return reference.settled_prompt(_model("deepseek_v32"), 45, NEW_TOKENS)


def assert_matches(family, answers):
    for answer in answers:
        expected = logprobs.reference_logprobs(_model(family), answer.sequence)
        logprobs.assert_matches(answer, expected)


def assert_close(family, answers, dtype=torch.bfloat16, fp8_cache=False, hidden_size=None):
    model = partial(_model, family, hidden_size=hidden_size)
    models = model(), model(dtype, fp8_cache), model(index_topk=reference.EVERY_KEY)
    tables = ([logprobs.reference_logprobs(m, a.sequence) for a in answers] for m in models)
    reference.assert_within_bound(answers, *tables)


def assert_some_drafts_accepted(accepted, drafted):
    print(figures := f"{accepted} of {drafted} drafts were accepted")
    least, most = ACCEPTED_SHARES
    assert least < accepted / drafted < most, figures
