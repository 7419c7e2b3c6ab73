"""The tiny sparse-MLA checkpoints with one config field dropped or changed at a time.

An engine must compute what transformers computes from the same folder, or name the field.
"""

import json
import random
import shutil
from copy import deepcopy
from typing import Any, NamedTuple

import pytest
import torch

from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import CONFIGS, folder_of
from testbed.cases.sparse_mla_weights import random_tensors
from testbed.logprobs import reference_logprobs

DROP = "dropped"
SCORED = 8  # the last tokens of a prompt, all past top-k
_LENGTH = 48


class Case(NamedTuple):
    family: str
    changes: dict[str, Any]  # a field of the rope is "section.key"
    refusal: str | None = None  # a pattern for the error

    def __str__(self):
        (field, value), *more = self.changes.items()
        return f"{self.family}-{field}" + ("-and-others" if more else f"-{value}")


def _drawn(field, *values):
    return {field: random.Random(field).choice(values)}


_MISFIT = r"tensor \S+ has shape|checkpoint lacks \S+|no use for: \S+"
# Each default below is another size than the tensors', and transformers cannot load them either.
_SIZES = {
    **_drawn("vocab_size", 320, 384),
    **_drawn("hidden_size", 128, 384),
    **_drawn("intermediate_size", 128, 384),
    **_drawn("moe_intermediate_size", 64, 192),
    **_drawn("n_routed_experts", 6, 12),
    **_drawn("q_lora_rank", 64, 192),
    **_drawn("index_n_heads", 12, 24),
}
_FITTING_SIZES = {"qk_nope_head_dim": 64, "v_head_dim": 96, "n_shared_experts": 2}
_FITTING_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 3}
# Neither transformers' result nor an engine's should depend on these.
_INERT = {
    "attention_dropout": 0.5,
    "initializer_range": 1.0,
    "use_cache": False,
    "output_router_logits": False,
    "mlp_bias": True,
    "head_dim": 192,
    "pad_token_id": 3,
    "bos_token_id": 4,
    "eos_token_id": 5,
    "dtype": "float16",
    "max_position_embeddings": 4096,
    "num_nextn_predict_layers": 1,
}
_HONOURED = (
    _drawn("rms_norm_eps", 0.03, 0.1),
    _drawn("index_topk", 16, 24),
    _drawn("routed_scaling_factor", 1.0, 4.0),
    _drawn("num_experts_per_tok", 1, 3),
    _drawn("first_k_dense_replace", 0, 2),
    {"norm_topk_prob": False},
    {"tie_word_embeddings": True},  # with a head of its own in the file, which wins
    {"mlp_layer_types": ["dense"] * 3 + ["sparse"], "first_k_dense_replace": 3},
    {"indexer_types": ["full", "shared", "shared", "full"]},  # which wins over the pattern
    {"index_topk_pattern": "FFSF"},
    {"rope_parameters.rope_theta": 300},
    _SIZES | _FITTING_SIZES,
    _INERT,
)
_REFUSED = {
    "hidden_act": "gelu",
    "attention_bias": True,
    "is_causal": False,
    "num_key_value_heads": 2,
    "kv_lora_rank": 256,
    "qk_rope_head_dim": 32,
    "index_head_dim": 64,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "moe_layer_freq": 2,
    "rope_interleave": False,
    "indexer_rope_interleave": False,
    "index_k_norm_eps": 0.1,
    "swiglu_limit": 0.5,
    "sliding_window": 16,
    "llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 1},
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 0,
    "mlp_layer_types": ["sparse", "dense", "sparse", "sparse"],
    "index_topk_pattern": "SFSF",
    "rope_parameters.partial_rotary_factor": 0.5,
}
_GLM_DROPS_REFUSED = {
    **dict.fromkeys((*_SIZES, "first_k_dense_replace", "index_topk_pattern"), _MISFIT),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), "num_key_value_heads"),
    "num_hidden_layers": "indexer_types",
}
# V3.2 shares GLM's code but for these, and SGLang reads its config with another class.
_V32_HONOURED = (
    *({field: DROP} for field in ("index_topk", "scoring_func", "topk_method")),
    *({field: DROP} for field in ("rope_theta", "rope_scaling", "rope_scaling.beta_fast")),
    {"rope_scaling.mscale_all_dim": DROP},
    {"rope_scaling.original_max_position_embeddings": DROP},
    {"rope_scaling.factor": 16.0},
    {"rope_scaling.beta_fast": 4.0, "rope_scaling.beta_slow": 0.1},
    {"rope_scaling.mscale": 0.5},
    {"rope_scaling.mscale_all_dim": 2.0},
    {"n_group": 4, "topk_group": 3},
)
_V32_REFUSED = {
    "n_group": DROP,
    "topk_group": DROP,
    "indexer_rope_interleave": True,
    "index_topk_pattern": "FS",
    "max_position_embeddings": 32768,
    "rope_scaling.type": "linear",
    "rope_scaling.mscale": DROP,
    "rope_scaling.attention_factor": 2.0,
    "rope_scaling.truncate": False,
}


def _refused(family, changes):
    return [Case(family, {field: value}, field.split(".")[-1]) for field, value in changes.items()]


_GLM, _V32 = "glm_moe_dsa", "deepseek_v32"
_NAMING = ("architectures", "model_type")
CASES = [
    *(Case(_GLM, {f: DROP}, _GLM_DROPS_REFUSED.get(f)) for f in CONFIGS[_GLM] if f not in _NAMING),
    *(Case(_GLM, changes) for changes in _HONOURED),
    *_refused(_GLM, _REFUSED),
    *(Case(_V32, changes) for changes in _V32_HONOURED),
    *_refused(_V32, _V32_REFUSED),
]


def folder(case):
    """A changed field gets tensors that fit it. A dropped one leaves them as they were."""
    config, fitted = (deepcopy(CONFIGS[case.family]) for _ in range(2))
    for path, value in case.changes.items():
        section, _, field = path.rpartition(".")
        fields = config[section] if section else config
        if value == DROP:
            del fields[field]
        else:
            fields[field] = fitted[field] = value
    return folder_of(config, random_tensors(CONFIGS[case.family] if case.refusal else fitted))


def assert_served_as_transformers(model_folder, score):
    """`score` takes a prompt, and gives the log-probabilities of its last `SCORED` tokens."""
    model = reference.with_engine_rounding(reference.load(model_folder))
    prompt = reference.settled_prompt(model, _LENGTH, new_tokens=1)
    expected = reference_logprobs(model, prompt)[:-1].gather(1, torch.tensor(prompt[1:])[:, None])
    torch.testing.assert_close(
        torch.tensor(score(tuple(prompt))), expected[-SCORED:, 0], atol=1e-3, rtol=0
    )


_scores = {}


def check(case, settled_config, start_and_score):
    """`settled_config` takes a folder, and gives the config that the engine would build from.

    `start_and_score` takes a folder and a prompt. Most dropped fields leave the engine with a
    config that it has already answered for, and then it is not started again.
    """
    model_folder = folder(case)
    if case.refusal == _MISFIT:
        with pytest.raises(RuntimeError, match=_MISFIT):
            start_and_score(model_folder, ())
    elif case.refusal:
        with pytest.raises(ValueError, match=f"does not support .*{case.refusal}"):
            settled_config(model_folder)
    else:
        settled = settled_config(model_folder).to_dict() | {"_name_or_path": ""}

        def score(prompt):
            if (key := (json.dumps(settled, sort_keys=True), prompt)) not in _scores:
                _scores[key] = start_and_score(model_folder, prompt)
            return _scores[key]

        assert_served_as_transformers(model_folder, score)
    shutil.rmtree(model_folder)
