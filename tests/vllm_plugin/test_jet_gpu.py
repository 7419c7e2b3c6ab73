"""Jet-Nemotron at the 2B's widths on vLLM's stock CUDA platform, in CUDA graphs."""

import pytest

from testbed.cases import jet_nemotron as jet
from testbed.gpu_memory import WHOLE_GPU, claimed
from testbed.vllm_engine import Engine
from tests.support.older_gpu import a100_variables
from tests.support.tensors import needs_hopper

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

# Unlike FlashAttention, it needs no library that an installation may lack.
ATTENTION = {"attention_backend": "TRITON_ATTN"}


def _count_eager_steps(llm):
    """Returns how often a Jet layer has run outside a graph since the last call."""
    from unittest.mock import Mock

    def count(model):
        layer = model.model.layers[0].self_attn
        earlier, layer.mix = layer.mix, Mock(wraps=layer.mix)
        return getattr(earlier, "call_count", 0)

    return llm.apply_model(count)[0]


def answers_on(backend, engine):
    at_start = engine.kernels()
    engine.call(_count_eager_steps)
    answers = engine.generate(jet.WIDE_PROMPTS, jet.NEW_TOKENS)
    assert 0 < engine.call(_count_eager_steps) <= len(jet.WIDE_PROMPTS), "decodes left the graphs"
    # A request that continues the longest: it resumes a cached state.
    answers += engine.generate([answers[-1].sequence], jet.NEW_TOKENS, prompt_logprobs=False)
    assert engine.usage() == {("jet_core", backend), ("project_token", backend)}
    assert at_start
    assert engine.kernels() == at_start
    return answers


@needs_hopper
@pytest.mark.whole_gpu
def test_with_no_memory_flag_on_hopper(tmp_path):
    folder = jet.write_2b_widths(tmp_path)
    with Engine(folder, defaults={}, gpu_gib=WHOLE_GPU, **ATTENTION) as engine:
        answers = answers_on("hopper", engine)
    with claimed(2):
        print("error:", jet.assert_reproduces_in_bf16(answers, folder, "cuda"))


def test_on_an_a100s_code_path(tmp_path, monkeypatch):
    for name, value in a100_variables().items():
        monkeypatch.setenv(name, value)  # the engine's interpreter reads AS_SM as it starts
    folder = jet.write_2b_widths(tmp_path)
    with Engine(folder, max_model_len=2048, max_num_seqs=8, **ATTENTION) as engine:
        answers = answers_on("triton", engine)
    print("error:", jet.assert_reproduces_in_bf16(answers, folder, "cuda"))
