"""DeepSeek V3.2 and GLM-5.2-FP8 at their released widths, with random block-fp8 weights.

Only the depth, the number of experts and the vocabulary are cut. What remains is the last dense
layer, the first layer of experts (which in GLM shares a top-k) and the MTP layer.
"""

import gc
import hashlib
import json
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from testbed.cases import sparse_mla_reference as reference
from testbed.cases import sparse_mla_weights as weights
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.logprobs import random_prompts

DATA = Path(__file__).parents[1] / "data" / "sparse_mla"
RELEASES = ("DeepSeek-V3.2", "GLM-5.2-FP8")
PROMPTS = random_prompts((4300, 4100, 3900), VOCAB_SIZE)  # about twice the top-k
NEW_TOKENS = 128

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_EXPERTS = 16  # the fewest for V3.2's eight groups
_KEPT_LAYERS = (2, 3)
_ATTENTION_GAIN = 16  # a mean over 2,048 keys is an eighth of the tiny models' over 32
_JUDGED = 1024  # only late tokens leave out enough keys for the selection to show
_CHUNK = 512  # of the reference, whose scores would otherwise take 9 GB a layer


def released_config(release):
    return json.loads((DATA / f"{release}.json").read_text())


def cut_config(release):
    config = released_config(release)
    kept = (*_KEPT_LAYERS, config["num_hidden_layers"])
    config |= {"vocab_size": VOCAB_SIZE, "eos_token_id": 1, "pad_token_id": None}
    config |= {"n_routed_experts": _EXPERTS, "num_hidden_layers": len(_KEPT_LAYERS)}
    for field in config.keys() & {"first_k_dense_replace", "index_skip_topk_offset"}:
        config[field] -= _KEPT_LAYERS[0]
    for field in config.keys() & {"indexer_types", "mlp_layer_types"}:
        config[field] = [config[field][layer] for layer in _KEPT_LAYERS]
    if modules := config["quantization_config"].get("modules_to_not_convert"):
        modules[:] = filter(None, (_renumbered(module, kept) for module in modules))
    return config


def _renumbered(module, kept):
    if not (match := re.fullmatch(r"model\.layers\.(\d+)(.*)", module)):
        return module
    return int(match[1]) in kept and f"model.layers.{kept.index(int(match[1]))}{match[2]}"


def checkpoint(release):
    """About 2.5 GB, made once and left in the temporary folder for other test processes."""
    config = cut_config(release)
    recipe = json.dumps([config, _ATTENTION_GAIN, _DEVICE, Path(weights.__file__).read_text()])
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"twinhull-{os.getuid()}-{release}-{digest}")
    with FileLock(f"{folder}.lock"):
        if not (folder / "config.json").exists():
            tensors = weights.random_tensors(config, True, _ATTENTION_GAIN, _DEVICE)
            weights.write_checkpoint(folder, config, tensors, VOCAB_SIZE)
            torch.cuda.empty_cache()
    return folder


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


def assert_close(release, answers, fp8_inputs=True):
    """Prefill and decode are judged apart, so that neither hides in the other's mean."""
    folder, sequences = checkpoint(release), [answer.sequence for answer in answers]
    exact = _logprobs(folder, sequences, torch.float32)
    coarse = _logprobs(folder, sequences, torch.bfloat16, fp8_inputs)
    dense = _logprobs(folder, sequences, torch.float32, index_topk=reference.EVERY_KEY)
    prefilled = [
        replace(a, tokens=[], logprobs=[], prompt_logprobs=a.prompt_logprobs[-_JUDGED:])
        for a in answers
    ]
    decoded = [replace(answer, prompt_logprobs=None) for answer in answers]
    for judged in (prefilled, decoded):
        reference.assert_within_bound(judged, exact, coarse, dense)


@torch.no_grad()
def _logprobs(folder, sequences, dtype, fp8_inputs=False, **changes):
    """One model is on the GPU at a time: 6 GB in float32."""
    model = reference.with_engine_rounding(_model(folder, dtype, **changes), fp8_inputs=fp8_inputs)
    tables = []
    for sequence in sequences:
        cache = DynamicCache(config=model.config)
        chunks = torch.tensor([sequence], device=_DEVICE).split(_CHUNK, 1)
        logits = [model(chunk, past_key_values=cache, use_cache=True).logits[0] for chunk in chunks]
        assert cache.get_seq_length() == len(sequence)
        tables.append(torch.cat(logits).float().log_softmax(-1).cpu())
    del model
    gc.collect()
    torch.cuda.empty_cache()
    return tables


def _model(folder, dtype, **changes):
    """transformers' model on the dequantised weights: its own fp8 path needs hub kernels."""
    config = AutoConfig.from_pretrained(folder, **changes)
    del config.quantization_config
    with torch.device(_DEVICE):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    tensors = load_file(folder / "model.safetensors")

    def read(name):
        values, scales = tensors[name].to(_DEVICE), tensors.get(f"{name}_scale_inv")
        return values if scales is None else weights.dequantize_blocks(values, scales.to(_DEVICE))

    for name, target in model.state_dict().items():
        if not (stacked := re.fullmatch(r"(.+\.experts)\.(gate_up|down)_proj", name)):
            target.copy_(read(name))
            continue
        for expert, matrix in enumerate(target):
            names = (f"{stacked[1]}.{expert}.{part}_proj.weight" for part in stacked[2].split("_"))
            matrix.copy_(torch.cat([read(name) for name in names]))
    return model
