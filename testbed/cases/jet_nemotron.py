"""A tiny Jet-Nemotron checkpoint, and what the authors' code computes with it."""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testbed.cases.jet_formulas import model_logprobs
from testbed.logprobs import Answer, assert_matches, logprob_errors

DATA = Path(__file__).parents[1] / "data" / "jet_nemotron"
TINY = DATA / "tiny"
EXPECTED = [
    Answer(case["prompt"], case["greedy"], case["greedy_logprobs"], case["prompt_logprobs"])
    for case in json.loads((TINY / "expected.json").read_text())
]
PROMPTS = [expected.prompt for expected in EXPECTED]  # of 1, 2, 5, 40, 65 and 300 tokens
NEW_TOKENS = 16  # greedy, with the end of text ignored
TOLERANCE = 1e-3
# Two bf16 computations that round at different places are each as far from the truth as the
# other, but their worst cases differ by chance.
_BF16_MARGIN = 2


def config_dict(size="tiny"):
    """The config.json of "tiny", or of the released "2B" or "4B"."""
    path = TINY / "config.json" if size == "tiny" else DATA / f"config-{size}.json"
    return json.loads(path.read_text())


def tiny_tensors():
    return load_file(TINY / "model.safetensors")


def write_variant(folder, tensors, **config_changes):
    """The tiny checkpoint with these tensors and config entries instead."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in TINY.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(config_dict() | config_changes))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_untied(folder):
    """With an LM head of its own. Compare with `model_logprobs(folder, ...)`."""
    tensors = tiny_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    return write_variant(folder, tensors, tie_word_embeddings=False)


def write_wide(folder, inner):
    """The same function, with each MLP's units scattered among `inner` that are zero."""
    tensors, own = tiny_tensors(), config_dict()["intermediate_size"]
    places = torch.linspace(0, inner - 1, own).long()
    for name in [name for name in tensors if ".mlp." in name]:
        axis, shape = int("down_proj" in name), list(tensors[name].shape)
        shape[axis] = inner
        tensors[name] = tensors[name].new_zeros(shape).index_copy(axis, places, tensors[name])
    return write_variant(folder, tensors, intermediate_size=inner)


def assert_reproduces(answers):
    """Each float32 answer, to one of `PROMPTS`, is the authors'. Returns the worst error."""
    assert answers
    errors = []
    for answer in answers:
        expected = EXPECTED[PROMPTS.index(answer.prompt)]
        assert answer.tokens == expected.tokens, f"a prompt of {len(answer.prompt)} tokens"
        pairs = list(zip(answer.logprobs, expected.logprobs, strict=True))
        if answer.prompt_logprobs is not None:
            pairs += zip(answer.prompt_logprobs, expected.prompt_logprobs, strict=True)
        errors.append(torch.tensor([a - b for a, b in pairs]).abs().max().item())
        assert errors[-1] <= TOLERANCE, f"off by {errors[-1]:.3g} after {len(answer.prompt)} tokens"
    return max(errors)


@cache
def reference_bf16_error():
    """The worst and the mean distance of the plain formulas in bf16 from expected.json."""
    errors = torch.cat(
        [logprob_errors(e, model_logprobs(TINY, e.sequence, torch.bfloat16)) for e in EXPECTED]
    )
    return errors.max().item(), errors.mean().item()


def assert_reproduces_in_bf16(answers):
    """Within twice the reference's own bf16 error. Returns the worst and the mean error.

    bf16 may take the other side of a near-tie and leave expected.json's continuation, so answers
    are scored by the float32 formulas, which reproduce that file within 1e-4.
    """
    worst, mean = (_BF16_MARGIN * error for error in reference_bf16_error())
    errors = []
    for answer in answers:
        reference = model_logprobs(TINY, answer.sequence)
        assert_matches(answer, reference, worst)
        errors.append(logprob_errors(answer, reference))
    errors = torch.cat(errors)
    assert errors.mean() <= mean, f"the mean error is {errors.mean():.3g}; the limit, {mean:.3g}"
    return errors.max().item(), errors.mean().item()
