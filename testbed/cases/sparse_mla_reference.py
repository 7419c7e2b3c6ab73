"""What transformers answers for the tiny sparse-MLA checkpoints.

Its indexer is unquantised, so its queries and keys are rounded here to the fp8 that engines keep.
That rounding turns float32 noise into whole steps, which can swap two nearly tied keys. `prompts`
therefore returns sequences in which no such swap is possible, and they must match to 1e-3.
"""

from functools import cache
from importlib.util import find_spec

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from testbed import logprobs
from testbed.cases.sparse_mla import VOCAB_SIZE, checkpoint
from testbed.cases.sparse_mla_weights import FP8_BLOCK

NEW_TOKENS = 8
PROMPT_LENGTHS = (150, 70, 28)  # two full pages; past top-k; passing it while decoding
EVERY_KEY = 2**20  # a top-k that leaves none out
FLOAT32_NOISE = 2e-6  # between two implementations' indexer queries and keys, of size 1
# Hopper's tensor cores add fp8 products in fewer bits than float32 has.
FP8_SUM_NOISE = 2**-13 if torch.cuda.is_available() else 0
_FP8_PRODUCTS = (
    "q_a_proj",
    "q_b_proj",
    "_mqa",
    "o_proj",
    "wq_b",
    "up_proj",
    "gate_proj",
    "experts",
)


def round_to_fp8(x):
    scale = (x.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale


def butterfly(x):
    """The fast Walsh-Hadamard transform of each row, scaled to keep its length."""
    rows, half = x.double(), 1
    while half < x.shape[-1]:
        low, high = rows.unflatten(-1, (-1, 2, half)).unbind(-2)
        rows, half = torch.stack((low + high, low - high), -2).flatten(-3), 2 * half
    return (rows * half**-0.5).to(x.dtype)


class _Fp8Indexer(TorchFunctionMode):
    """Rounds the operands of an indexer's first product; the second weighs the heads."""

    def __init__(self, topk, pool, unsettled, rotated):
        super().__init__()
        self.topk, self.pool, self.unsettled, self.rotated = topk // pool, pool, unsettled, rotated
        self.q = self.k = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and self.q is None:
            self.q, self.k = args[0], args[1].mT
            if self.rotated:
                self.q, self.k = butterfly(self.q), butterfly(self.k)
            args = round_to_fp8(self.q), round_to_fp8(self.k).mT
        elif function is torch.matmul and self.unsettled is not None:
            weights = args[0][0, :, 0]
            self.unsettled.append(_may_swap(self.q[0], self.k[0, 0], weights, self.topk, self.pool))
        return function(*args, **(kwargs or {}))


def _may_swap(q, k, weights, topk, pool=1):
    """For each token, whether noise in q and k could change which keys it selects.

    Each key stands for `pool` tokens, and is seen from the last of them on.
    """
    if len(k) <= topk:
        return k.new_zeros(len(q), dtype=torch.bool)
    dq, dk = (round_to_fp8(x + FLOAT32_NOISE) - round_to_fp8(x - FLOAT32_NOISE) for x in (q, k))
    q, k = round_to_fp8(q), round_to_fp8(k)
    products = q @ k.T
    scores = torch.einsum("th,ths->ts", weights, products.relu())
    sum_noise = FP8_SUM_NOISE * torch.einsum("th,ths->ts", weights.abs(), products.abs())
    dq, q = (torch.einsum("th,thd->td", weights.abs(), x.abs()) for x in (dq, q))
    slack = dq @ k.abs().T + q @ dk.abs().T + FLOAT32_NOISE * scores.std() + sum_noise
    keys, tokens = (torch.arange(1, len(x) + 1, device=k.device) for x in (k, q))
    scores = scores.masked_fill(keys * pool > tokens[:, None], -torch.inf)
    chosen = scores.topk(topk).indices
    weakest_chosen = (scores - slack).gather(1, chosen).amin(1)
    return weakest_chosen < (scores + slack).scatter(1, chosen, -torch.inf).amax(1)


@cache
def model(family, dtype=torch.float32, fp8_cache=False, fp8_inputs=False, **changes):
    """`changes` are those of `checkpoint`, and the rest those of `with_engine_rounding`."""
    return with_engine_rounding(load(checkpoint(family, **changes), dtype), fp8_cache, fp8_inputs)


def load(folder, dtype=torch.float32, **changes):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", **changes
    )


def with_engine_rounding(loaded, fp8_cache=False, fp8_inputs=False, rotated=None):
    """`fp8_cache` rounds latent rows as fp8_ds_mla does, and `fp8_inputs` rounds what enters a
    projection as block-fp8 products do. The indexer's operands are always rounded, and if
    `rotated`, after a Hadamard rotation: by default, where this environment's engine does so."""
    if rotated is None:
        rotated = _rotates(loaded.config)
    loaded.unsettled = None
    for name, module in loaded.named_modules():
        if name.endswith(".indexer"):
            _quantize_indexer(loaded, module, rotated)
        if fp8_cache and name.endswith("kv_a_layernorm"):
            module.register_forward_hook(lambda module, args, x: _round_blocks(x))
        if fp8_inputs and name.endswith(_FP8_PRODUCTS):
            module.register_forward_pre_hook(lambda _, args: (_round_blocks(args[0]), *args[1:]))
    return loaded.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _rotates(config):
    is_allowed = getattr(config, "index_apply_hadamard", True)
    return bool(find_spec("sglang") and config.model_type == "deepseek_v32" and is_allowed)


def _round_blocks(x):
    return round_to_fp8(x.unflatten(-1, (-1, FP8_BLOCK))).flatten(-2)


def _quantize_indexer(owner, indexer, rotated):
    exact, pool = indexer.forward, getattr(indexer, "index_kpool", 1)

    def forward(*args, **kwargs):
        with _Fp8Indexer(indexer.index_topk, pool, owner.unsettled, rotated) as mode:
            selection = exact(*args, **kwargs)
        assert mode.q is not None, "transformers' indexer no longer calls torch.matmul"
        return selection

    indexer.forward = forward


def reference(family, tokens, **options):
    """Log-probabilities `[len(tokens), vocab]`. `options` are those of `model`."""
    return logprobs.reference_logprobs(model(family, **options), tokens)


@cache
def prompts(family):
    return [settled_prompt(model(family), length) for length in PROMPT_LENGTHS]


def jobs(family):
    """(prompt, max_tokens) pairs of mixed lengths, none of which meets a near-tie."""
    continued = [(prompt, count) for prompt in prompts(family) for count in (3, NEW_TOKENS)]
    return continued + [(prompts(family)[0][:length], 1) for length in (1, 33, 64, 65, 129)]


def settled_prompt(reference_model, length, new_tokens=NEW_TOKENS, beginning=()):
    """Redraws tokens until the prompt and its greedy continuation select with a margin.

    A `beginning` that is settled already saves most of the search.
    """
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(VOCAB_SIZE, (length,), generator=generator).tolist()
    tokens[: len(beginning)] = beginning
    while len(tokens) < length + new_tokens:
        reference_model.unsettled = unsettled = []
        following = logprobs.reference_logprobs(reference_model, tokens)[-1].argmax()
        reference_model.unsettled = None
        if len(positions := torch.stack(unsettled).any(0).nonzero()):
            tokens = tokens[:length]
            redrawn = min(int(positions[0]), length - 1)
            tokens[redrawn] = int(torch.randint(VOCAB_SIZE, (), generator=generator))
        else:
            tokens.append(int(following))
    return tokens[:length]


def assert_matches(family, answer):
    """For float32 answers to `prompts`, of at most `NEW_TOKENS` tokens."""
    logprobs.assert_matches(answer, reference(family, answer.sequence), 1e-3)


def assert_close(
    family, answers, dtype=torch.bfloat16, fp8_cache=False, fp8_inputs=False, factor=1.5, **changes
):
    """For coarser arithmetic, where keys do swap: at most `factor` times transformers' error."""
    arithmetic = {"dtype": dtype, "fp8_cache": fp8_cache, "fp8_inputs": fp8_inputs}
    variants = changes, changes | arithmetic, changes | {"index_topk": EVERY_KEY}
    references = ([reference(family, a.sequence, **how) for a in answers] for how in variants)
    assert_within_bound(answers, *references, factor)


def assert_within_bound(answers, exacts, coarses, denses, factor=1.5):
    """Takes each answer's reference in float32, in the engine's arithmetic, and without a top-k.

    Also checks that the bound would catch an engine that ignored the selection.
    """
    errors, own_errors, dense_errors = [], [], []
    for answer, exact, coarse, dense in zip(answers, exacts, coarses, denses, strict=True):
        errors.append(logprobs.logprob_errors(answer, exact))
        scored = slice(len(answer.sequence) - 1 - len(errors[-1]), len(answer.sequence) - 1)
        own_errors.append((coarse - exact)[scored].abs().mean(-1))
        dense_errors.append((dense - exact)[scored].abs().mean(-1))
    error, own, dense = (float(torch.cat(x).mean()) for x in (errors, own_errors, dense_errors))
    figures = f"mean error {error:.4f}; transformers' own {own:.4f}; dense attention {dense:.4f}"
    print(figures)
    assert factor * own < 0.7 * dense, f"the bound tells nothing: {figures}"
    assert error <= factor * own, figures
