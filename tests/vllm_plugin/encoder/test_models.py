"""Vision and audio models through real vLLM, beside transformers."""

import sys
from collections import Counter

import pytest
import torch

from testbed import pictures
from testbed.cases import qwen2_5_vl, smolvlm, whisper
from testbed.logprobs import assert_matches
from testbed.vllm_engine import ON_GPU, Engine
from tests.support.npu_stand_in import UNPAD, HostReads, StandIn

pytestmark = pytest.mark.slow
on_the_cpu_platform = pytest.mark.skipif(ON_GPU, reason="it runs on twinhull's CPU platform")

QWEN_OPTIONS = {"limit_mm_per_prompt": {"image": 2, "video": 0}, "skip_mm_profiling": True}
QWEN_REQUEST = {"prompt": qwen2_5_vl.PROMPT, "multi_modal_data": {"image": qwen2_5_vl.images()}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return qwen2_5_vl.write_checkpoint(tmp_path_factory.mktemp("qwen2_5_vl"))


def encoder_backends(engine):
    return {backend for operator, backend in engine.usage() if operator == "encoder_attention"}


def rounding_tolerance(folder, answer, dtype):
    """Three times the largest error that transformers itself makes in this dtype."""
    exact, rounded = (qwen2_5_vl.reference(folder, answer, x) for x in (torch.float32, dtype))
    targets = torch.tensor(answer.sequence[1:])[:, None]
    return 3 * (exact - rounded)[:-1].gather(1, targets).abs().max().item()


@on_the_cpu_platform
def test_qwen_with_two_images_of_different_size(qwen):
    with Engine(qwen, **QWEN_OPTIONS) as engine:
        (answer,) = engine.generate([QWEN_REQUEST])
        assert encoder_backends(engine) == {"reference"}
    assert_matches(answer, qwen2_5_vl.reference(qwen, answer))


def install_a_310p():
    from vllm_plugin.encoder import choice

    sys.modules["torch_npu"] = StandIn()
    choice._platform_is_ascend = lambda: True


def count_reads_in_the_tower(llm):
    """Forget the warm-up, and watch the host's reads inside each attention layer."""
    npu = sys.modules["torch_npu"]
    npu.calls.clear()
    npu.host = HostReads()

    def watch(model):
        for block in model.visual.blocks:
            layer = block.attn.attn
            layer.register_forward_pre_hook(lambda *_: npu.host.__enter__() and None)
            layer.register_forward_hook(lambda *_: npu.host.__exit__(None, None, None))

    llm.apply_model(watch)


def what_the_chip_saw(llm):
    npu = sys.modules["torch_npu"]
    calls = [(c.operator, c.kwargs["query"].shape[-1], len(c.kwargs["seq_len"])) for c in npu.calls]
    return calls, npu.host.reads


@on_the_cpu_platform
def test_qwen_on_the_310p_stand_in(qwen):
    with Engine(qwen, setup=install_a_310p, **QWEN_OPTIONS) as engine:
        engine.call(count_reads_in_the_tower)
        (answer,) = engine.generate([QWEN_REQUEST])
        calls, reads = engine.call(what_the_chip_saw)
        assert encoder_backends(engine) == {"ascend310p"}
        assert engine.log().count("the 310P attends in float16 only") == 1
    tolerance = rounding_tolerance(qwen, answer, torch.float16)
    assert_matches(answer, qwen2_5_vl.reference(qwen, answer), tolerance)
    # One call a layer: 6 + 2 windows, then the 2 images.
    assert calls == [(UNPAD, 128, 8), (UNPAD, 128, 2)] * (qwen2_5_vl.VISION_LAYERS // 2)
    # One sync for each of the two cu_seqlens tensors. vLLM keeps max_seqlen on the host.
    assert Counter(reads) == {"tolist": 2, "__int__": qwen2_5_vl.VISION_LAYERS}


@pytest.mark.gpu
def test_on_stock_cuda_no_picture_waits_for_a_compilation(qwen):
    options = QWEN_OPTIONS | {
        "attention_backend": "TRITON_ATTN",  # needs no compiled library
        "mm_encoder_attn_backend": "TRITON_ATTN",
        "enforce_eager": True,
    }
    env = {"TWINHULL_ENCODER_ATTENTION": "on"}
    with Engine(qwen, env=env, dtype="float16", **options) as engine:
        compiled = engine.kernels()
        assert compiled
        (answer,) = engine.generate([QWEN_REQUEST])
        for pair in pictures.pairs_of_many_sizes():
            engine.generate([QWEN_REQUEST | {"multi_modal_data": {"image": pair}}], 1)
        assert engine.kernels() == compiled
        assert set() < encoder_backends(engine) <= {"triton", "hopper"}
    tolerance = rounding_tolerance(qwen, answer, torch.float16)
    assert_matches(answer, qwen2_5_vl.reference(qwen, answer), tolerance)


@on_the_cpu_platform
def test_whisper():
    request = {
        "prompt": whisper.PROMPT,
        "multi_modal_data": {"audio": (whisper.sound(), whisper.SAMPLE_RATE)},
    }
    with Engine(whisper.checkpoint(), max_model_len=448, max_num_batched_tokens=2048) as engine:
        (answer,) = engine.generate([request], prompt_logprobs=False)
        assert encoder_backends(engine) == {"reference"}
    assert_matches(answer, whisper.reference(answer))


def describe_the_picture(llm):
    from vllm import SamplingParams

    messages = [{"role": "user", "content": smolvlm.message_content()}]
    (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    return output.outputs[0].text


@on_the_cpu_platform
def test_smolvlm_describes_a_picture():
    options = {"mm_processor_kwargs": smolvlm.PROCESSOR_OPTIONS, "skip_mm_profiling": True}
    with Engine(smolvlm.checkpoint(), **options) as engine:
        description = engine.call(describe_the_picture)
        assert encoder_backends(engine) == {"reference"}
    assert all(word in description.lower() for word in smolvlm.EXPECTED_WORDS), description
