"""Jet-Nemotron checkpoints: a tiny one with the authors' results, and generated ones."""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from shared_ops import JetNemotronConfig
from shared_ops.models.jet.shapes import checkpoint_shapes
from testbed.cases.jet_formulas import model_logprobs
from testbed.logprobs import Answer, assert_matches, logprob_errors, random_prompts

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
# For `write_2b_widths`: the last passes the window, and is long enough for the fused MLP.
WIDE_PROMPTS = random_prompts([1, 3, 70, 200, 1300], vocab_size=256)
# An engine would obey each of these, and the authors' code reads none.
FOREIGN_FIELDS = {
    "attention_bias": True,
    "attention_chunk_size": 8,
    "final_logit_softcapping": 2.0,
    "is_causal": False,
    "is_encoder_decoder": True,
    "kv_lora_rank": 16,
    "logit_scale": 0.5,
    "mlp_bias": True,
    "mrope_section": [4, 4, 8],
    "num_kv_shared_layers": 1,
    "qkv_bias": False,
    "rotary_pct": 0.5,
    "sliding_window": 4,
    "use_bidirectional_attention": True,
    "use_sliding_window": True,
    "v_head_dim": 8,
}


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


def random_tensors(config):
    """In bf16, scaled so that every layer matters, and a state remembers dozens of tokens."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in checkpoint_shapes(JetNemotronConfig(**config)).items():
        offset = 1 if "norm" in name else -3 if "dt_bias" in name else 0
        noise = torch.randn(shape, generator=generator) * shape[-1] ** -0.5
        tensors[name] = (noise + offset).bfloat16()
    return tensors


def write_2b_widths(folder):
    """The released 2B, cut to four layers and the tiny tokenizer's vocabulary."""
    cut = ("layer_types", "num_hidden_layers", "vocab_size", "bos_token_id", "eos_token_id")
    config = config_dict("2B") | {name: config_dict()[name] for name in cut}
    return write_variant(folder, random_tensors(config), **config)


def write_unusual(folder, rope_type, tie_word_embeddings):
    """Every field that counts is off its usual value, and every foreign one is set.

    The file has a head of its own, whatever the config says. No width suits SGLang's CPU kernels,
    which it would pad on two ranks.
    """
    block = {"num_heads": 2, "head_dim": 16, "expand_v": 1.5, "conv_size": 1, "norm_eps": 0.01}
    rope = {"rope_type": rope_type, "factor": 4.0, "attn_factor": 3.0, "mrope_section": [4, 4, 4]}
    if rope_type == "yarn":
        rope |= {"original_max_position_embeddings": 256, "beta_fast": 8, "beta_slow": 2}
        rope |= {"attention_factor": 1.4, "mscale": 2.0, "mscale_all_dim": 1.0}
    elif rope_type == "llama3":
        rope |= {
            "original_max_position_embeddings": 64,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
        }
    changes = FOREIGN_FIELDS | {
        "efficient_attention_config": {
            "jet": block | {"dconv_generator_reduction": 4},
            "swa": {"window_size": 9},
        },
        "layer_types": ["swa", "jet", "attn"],
        "num_hidden_layers": 3,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "rms_norm_eps": 0.02,
        "rope_theta": 500.0,
        "rope_scaling": rope,
        "max_position_embeddings": 1024,
    }
    tensors = random_tensors(config_dict() | changes | {"tie_word_embeddings": False})
    return write_variant(folder, tensors, **changes, tie_word_embeddings=tie_word_embeddings)


def assert_follows_the_formulas(answers, folder):
    """For float32 answers from any checkpoint."""
    assert answers
    for answer in answers:
        assert_matches(answer, model_logprobs(folder, answer.sequence), TOLERANCE)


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


def assert_reproduces_in_bf16(answers, folder=TINY, device="cpu"):
    """Within twice the formulas' own bf16 error. Returns the worst and the mean error.

    bf16 may take the other side of a near-tie and leave expected.json's continuation, so answers
    are scored by the float32 formulas, which reproduce that file within 1e-4.
    """
    references = [model_logprobs(folder, answer.sequence, device=device) for answer in answers]
    if folder == TINY:
        own_error = reference_bf16_error()
    else:
        rounded = (model_logprobs(folder, a.sequence, torch.bfloat16, device) for a in answers)
        own_error = _distance(answers, references, rounded)
    return _assert_within_twice(own_error, answers, references)


def assert_reproduces_in_fp8(answers, folder, device):
    """Within twice the formulas' own fp8 error, and further off than bf16 would ever be."""

    def formulas(*precision, **options):
        return [model_logprobs(folder, a.sequence, *precision, device, **options) for a in answers]

    references = formulas(torch.float32)
    own_error = _distance(answers, references, formulas(torch.bfloat16, fp8=True))
    worst, mean = _assert_within_twice(own_error, answers, references)
    _, mean_in_bf16 = _distance(answers, references, formulas(torch.bfloat16))
    assert mean > _BF16_MARGIN * mean_in_bf16, "the weights were not quantized"
    return worst, mean


def assert_each_follows_its_own(answers, folders):
    """Each bf16 answer is its own checkpoint's, and could not pass for another's."""
    for answer, own in zip(answers, folders, strict=True):
        _, error = assert_reproduces_in_bf16([answer], own)
        for other in set(folders) - {own}:
            assert logprob_errors(answer, model_logprobs(other, answer.sequence)).mean() > 4 * error


def _distance(answers, references, others):
    """The worst and the mean gap between two sets of log-probabilities, at the answers' tokens."""
    gaps = [
        (other - reference)[:-1].gather(1, torch.tensor(answer.sequence[1:])[:, None]).abs()
        for answer, reference, other in zip(answers, references, others, strict=True)
    ]
    return torch.cat(gaps).max().item(), torch.cat(gaps).mean().item()


def _assert_within_twice(own_error, answers, references):
    worst, mean = (_BF16_MARGIN * error for error in own_error)
    for answer, reference in zip(answers, references, strict=True):
        assert_matches(answer, reference, worst)
    errors = torch.cat(list(map(logprob_errors, answers, references)))
    assert errors.mean() <= mean, f"the mean error is {errors.mean():.3g}; the limit, {mean:.3g}"
    return errors.max().item(), errors.mean().item()
