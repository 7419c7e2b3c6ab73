"""Pages that leave an engine: for a decoder, over NIXL on loopback, or for stock vLLM."""

import socket
from importlib.util import find_spec

import pytest
import torch

from shared_ops import write_index_cache, write_mla_cache
from testbed import vllm_interpreted
from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import checkpoint
from testbed.vllm_engine import ON_GPU, Engine
from tests.vllm_plugin.test_sparse_mla import BACKEND
from tests.vllm_plugin.test_sparse_mla_features import spoil_caches

pytestmark = pytest.mark.slow

FAMILY = "glm_moe_dsa"


def engine_with_nixl(role):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        _, port = probe.getsockname()
    env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}
    env["UCX_TLS"] = "tcp,cuda_copy" if ON_GPU else "tcp"
    transfer = {"kv_connector": "NixlConnector", "kv_role": role}
    options = {"attention_backend": BACKEND, "kv_transfer_config": transfer}
    return Engine(checkpoint(FAMILY), env=env, **options)


def _prefill(llm, prompt):
    """What a proxy hands to the decoder."""
    from vllm import SamplingParams

    extra = {"kv_transfer_params": {"do_remote_decode": True}}
    sampling = SamplingParams(max_tokens=1, extra_args=extra)
    (output,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    return output.kv_transfer_params


@pytest.mark.skipif(not find_spec("nixl"), reason="it needs NIXL")
def test_the_decoder_prefills_nothing():
    with engine_with_nixl("kv_producer") as prefiller, engine_with_nixl("kv_consumer") as decoder:
        decoder.call(spoil_caches)
        answers = []
        for prompt in reference.prompts(FAMILY):
            extra = {"kv_transfer_params": prefiller.call(_prefill, prompt)}
            answers += decoder.generate([prompt], prompt_logprobs=False, extra_args=extra)
        received = decoder.counter("vllm:external_prefix_cache_hits")
    assert received == sum(reference.PROMPT_LENGTHS)
    if ON_GPU:
        reference.assert_close(FAMILY, answers)
    else:
        for answer in answers:
            reference.assert_matches(FAMILY, answer)


def _stocks_pages_and_ours(model, tokens=12):
    """vLLM's writer norms first. Signs times weights that fp8 holds pass through it exactly."""
    from vllm.models.deepseek_v32.common.kernels import fused_norm_rope

    def signs(width):
        return (torch.rand(tokens, width).argsort(1) % 2 * 2 - 1).float()

    def sizes(width):
        return (torch.randn(width).abs() + 0.5).to(torch.float8_e4m3fn).float()

    impl = model.model.layers[0].self_attn.mla_attn.mla_attn.impl
    with torch.device(impl.topk_indices_buffer.device):
        slots, unturned = torch.randperm(64)[:tokens], torch.tensor([[1.0] * 32 + [0.0] * 32])
        latent, rope, key = signs(512), signs(64) * sizes(64), signs(128)
        # The last group is below the smallest scale.
        gains = sizes(512) * torch.tensor([0, 5, -3, -13.0]).exp2().repeat_interleave(128)
        key_gains = sizes(128)
        stock, ours = (
            [torch.zeros(1, 64, width, dtype=torch.uint8) for width in (656, 132)] for _ in range(2)
        )
    fused_norm_rope(
        *(slots * 0, latent, gains, 0.0, latent, gains, 0.0, rope, unturned),
        *(key, key_gains, 0 * key_gains, 0.0, unturned, impl.topk_indices_buffer),
        slot_mapping=slots,
        mla_kv_cache=stock[0],
        mla_kv_cache_dtype="fp8_ds_mla",
        indexer_k_cache=stock[1],
    )
    write_mla_cache(latent * gains, rope, ours[0], slots, kv_format=impl.attention.kv_format)
    write_index_cache(key * key_gains, ours[1], slots)
    return [[page.flatten().tolist() for page in pages] for pages in (stock, ours)]


def _compare_with_stock(llm):
    return llm.apply_model(_stocks_pages_and_ours)[0]


@pytest.mark.any_device
@pytest.mark.skipif(
    ON_GPU and not (8, 9) <= torch.cuda.get_device_capability() < (10, 0),
    reason="vLLM's writer needs sm89, and packs its index scales on sm100",
)
def test_fp8_pages_are_stock_vllms():
    options = {"attention_backend": BACKEND, "kv_cache_dtype": "fp8_ds_mla"}
    with Engine(checkpoint(FAMILY), **options, **{} if ON_GPU else vllm_interpreted.OPTIONS) as e:
        stock, ours = e.call(_compare_with_stock)
    assert all(map(any, stock))
    assert ours == stock
