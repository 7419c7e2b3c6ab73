"""Jet-Nemotron in vLLM with LoRA adapters."""

import pytest

from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_adapters import write_adapters
from testbed.vllm_engine import Engine, EngineError, _answer

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

OPTIONS = {"max_num_seqs": 8, "attention_backend": "TRITON_ATTN"}


def _generate(llm, prompt, adapters):
    """One batch, in which the prompt runs with each adapter in turn. None is the base model."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    sampling = SamplingParams(
        max_tokens=jet.NEW_TOKENS, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    requests = [
        path and LoRARequest(path.name, index, str(path)) for index, path in enumerate(adapters, 1)
    ]
    prompts = [{"prompt_token_ids": prompt}] * len(adapters)
    return list(map(_answer, llm.generate(prompts, sampling, lora_request=requests)))


def _add_adapter(llm, path):
    from vllm.lora.request import LoRARequest

    llm.llm_engine.add_lora(LoRARequest(path.name, 99, str(path)))


def test_two_adapters_and_the_base_model_in_one_batch(tmp_path):
    merged = write_adapters(tmp_path)
    every, some, refused = (tmp_path / name for name in ("every", "some", "refused"))
    with Engine(jet.TINY, enable_lora=True, max_loras=2, **OPTIONS) as engine:
        answers = engine.call(_generate, jet.PROMPTS[-1], [every, some, None])
        assert "jet_core" in dict(engine.usage())
        with pytest.raises(EngineError, match=r"but received .*kernel_generator\.w2"):
            engine.call(_add_adapter, refused)
    jet.assert_each_follows_its_own(answers, merged)
