"""What transformers answers for the tiny DeepSeek V4.

As for the other sparse models, its indexer's operands are rounded to fp8 here, and `prompts` meet
no near-tie.
"""

from functools import cache

import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RMSNorm

from testbed import logprobs
from testbed.cases.deepseek_v4 import checkpoint
from testbed.cases.sparse_mla_reference import (
    EVERY_KEY,
    NEW_TOKENS,
    _may_swap,
    _round_blocks,
    assert_within_bound,
    round_to_fp8,
    settled_prompt,
)

# Past a page of 256; reaching the end of one, and of the window and a group, while decoding.
PROMPT_LENGTHS = (292, 252, 124)
PREFIX_LENGTHS = (1, 2, 3, 4, 5, 8, 67, 68, 127, 128, 129, 130, 255, 256, 257)
_ROW, _ROPE, _SCALE_GROUP = 512, 64, 64
_FP8_PRODUCTS = ("q_a_proj", "q_b_proj", "attn.kv_proj", "o_b_proj", "down_proj", "experts")


def load(folder, dtype=torch.float32, **changes):
    """By class, because SGLang puts a config of its own under this model type."""
    config = DeepseekV4Config.from_pretrained(folder, **changes)
    loaded, report = DeepseekV4ForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    for module in loaded.modules():
        if isinstance(module, DeepseekV4RMSNorm):
            module.to(dtype)  # transformers 5.19 keeps them in float32, and fails on their output
    return loaded


@cache
def model(dtype=torch.float32, fp8_cache=False, fp8_inputs=False, **changes):
    """`changes` replace fields of transformers' config."""
    return with_engine_rounding(load(checkpoint(), dtype, **changes), fp8_cache, fp8_inputs)


def with_engine_rounding(loaded, fp8_cache=False, fp8_inputs=False):
    """`fp8_cache` rounds rows as fp8_dsv4 does, and `fp8_inputs` rounds what enters a projection
    as block-fp8 products do. The indexer's operands are always rounded."""
    loaded.unsettled = None

    def round_operands(scorer, args):
        q, k, x = args
        if loaded.unsettled is not None:
            weights, topk = scorer.weights_proj(x)[0], loaded.config.index_topk
            loaded.unsettled.append(_may_swap(q[0], k[0], weights, topk, pool=4))
        return round_to_fp8(q), round_to_fp8(k), x

    for name, module in loaded.named_modules():
        if name.endswith(".scorer"):
            module.register_forward_pre_hook(round_operands)
        if fp8_cache and name.endswith("kv_norm") and len(module.weight) == _ROW:
            module.register_forward_hook(lambda module, args, rows: _round_rows(rows))
        if fp8_inputs and name.endswith(_FP8_PRODUCTS):
            module.register_forward_pre_hook(lambda _, args: (_round_blocks(args[0]), *args[1:]))
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _round_rows(rows):
    groups = rows[..., :-_ROPE].unflatten(-1, (-1, _SCALE_GROUP))
    return torch.cat([round_to_fp8(groups).flatten(-2), rows[..., -_ROPE:].bfloat16()], dim=-1)


def reference(tokens, **options):
    """Log-probabilities `[len(tokens), vocab]`. `options` are those of `model`."""
    return logprobs.reference_logprobs(model(**options), tokens)


@cache
def prompts():
    """Each may be continued by `NEW_TOKENS` tokens."""
    return [settled_prompt(model(), length) for length in PROMPT_LENGTHS]


def prefixes():
    """Each may be continued by one token."""
    return [prompts()[0][:length] for length in PREFIX_LENGTHS]


def jobs():
    """(prompt, max_tokens) pairs of mixed lengths, none of which meets a near-tie."""
    return [(prompt, NEW_TOKENS) for prompt in prompts()] + [(prompt, 1) for prompt in prefixes()]


@cache
def _exact(tokens):
    return reference(list(tokens))


def assert_matches(answer):
    """For float32 answers to `jobs`."""
    seen, longest = answer.sequence[:-1], prompts()[0]
    table = _exact(tuple(longest if seen == longest[: len(seen)] else seen))
    logprobs.assert_matches(answer, table, 1e-3)


def assert_close(answers, dtype=torch.bfloat16, fp8_cache=False, fp8_inputs=False, factor=1.5):
    """For coarser arithmetic, where keys do swap: at most `factor` times transformers' error."""
    arithmetic = {"dtype": dtype, "fp8_cache": fp8_cache, "fp8_inputs": fp8_inputs}
    variants = {}, arithmetic, {"index_topk": EVERY_KEY}
    references = ([reference(answer.sequence, **how) for answer in answers] for how in variants)
    assert_within_bound(answers, *references, factor)
