"""Taking SGLang's GLM-5.3-Flash off DeepGEMM and TileLang, and on a CPU off Triton.

Applied only where our backend serves that model.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from sglang_plugin.compat.hooks import Hook, HookError, around
from shared_ops.dense.experts import swiglu
from shared_ops.dense.recurrent import sigmoid_gated_norm

_LAYER = "models.glm5_next:Glm5NextDecoderLayer"


@around("arg_groups.mamba_hook:_platform_supports_mamba_cache_extra_buffer")
def keep_states_for_the_radix_cache(supports: Callable[[], bool]) -> bool:
    """Pages of 256 tokens need those copies, which both backends of our linear layers make.

    Remove when SGLang asks the backend, and not the platform.
    """
    return True


@around("managers.schedule_batch:ScheduleBatch.prepare_for_decode", "self")
def pin_nothing_on_a_cpu(prepare: Callable[[Any], Any], batch: Any) -> Any:
    """It pins the mask of the states to keep, which needs a GPU's driver.

    Remove when it asks whether the platform pins memory.
    """
    if str(batch.device) != "cpu":
        return prepare(batch)
    with patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):
        return prepare(batch)


@around("configs.mamba_utils:mamba2_state_dtype", "config")
def keep_windows_in_the_models_dtype(dtypes: Callable[..., Any], config: Any = None) -> Any:
    """The convolution's inputs are kept in bf16 for any model, unless a variable says otherwise.

    Remove when they follow --dtype.
    """
    from sglang.srt.environ import envs
    from sglang.srt.runtime_context import process_model_config

    if envs.SGLANG_MAMBA_CONV_DTYPE.is_set():
        return dtypes(config)
    return replace(dtypes(config), conv=process_model_config().dtype)


@around(
    f"{_LAYER}._hc_pre",
    *("self", "hc_fn", "hc_scale", "hc_base", "hidden_states", "out_norm_weight", "out_norm_eps"),
)
def read_streams_without_tilelang(stock: Callable[..., Any], layer: Any, *args: Any) -> tuple:
    """SGLang's mHC needs TileLang and DeepGEMM, or runs some hundred PyTorch operators.

    Remove when it has a Triton path on NVIDIA GPUs.
    """
    from shared_ops.models.glm53.layer import read_streams

    *mixing, flat, norm, _ = args
    streams = flat.unflatten(1, (layer.config.hc_mult, -1))
    x, post, comb = read_streams(streams, tuple(mixing), norm, layer.config)
    return x, comb.flatten(1), post, norm is not None


@around(f"{_LAYER}.hc_post", "self", "hidden_states", "residual", "h_res", "h_post")
def write_streams_without_tilelang(
    stock: Callable[..., Any], layer: Any, y: Any, flat: Any, comb: Any, post: Any
) -> torch.Tensor:
    """The other half of mHC, which needs TileLang too.

    Remove when it has a Triton path on NVIDIA GPUs.
    """
    from shared_ops import mhc_post

    by_stream = (layer.config.hc_mult, -1)
    return mhc_post(y, flat.unflatten(1, by_stream), post, comb.unflatten(1, by_stream)).flatten(1)


@around(
    f"{_LAYER}.hc_ffn_post_pre",
    *("self", "hidden_states", "residual", "h_res", "h_post", "out_norm_weight", "out_norm_eps"),
)
def fuse_no_stream_steps(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Small batches would take a TileLang kernel. Without a result, SGLang runs the two steps.

    Remove when mHC has a Triton path on NVIDIA GPUs.
    """


@around(
    "layers.attention.attention_registry:_create_linear_attention_backend", "runner", "fallback"
)
def attend_linearly_on_a_cpu(create: Callable[..., Any], runner: Any, fallback: type) -> Any:
    """SGLang's linear attention is in Triton.

    Remove when it has a PyTorch path.
    """
    from sglang_plugin.glm53.linear import PlainLinearBackend

    return PlainLinearBackend(runner) if runner.device == "cpu" else create(runner, fallback)


@around("models.deepseek_v2:silu_and_mul_clamp", "input", "output", "swiglu_limit")
def clamp_in_any_dtype(
    kernel: Callable[..., None], gate_up: torch.Tensor, out: torch.Tensor, limit: float
) -> None:
    """A clamped MLP calls a CUDA kernel for 16-bit values, on any platform.

    Remove when it is one of SGLang's fused operators.
    """
    if gate_up.is_cuda and gate_up.dtype != torch.float32:
        kernel(gate_up, out, limit)
    else:
        out.copy_(swiglu(gate_up, limit))


def _gated_norm_on_a_cpu(forward: Callable[..., Any], norm: Any, x: Any, gate: Any) -> Any:
    """The linear layers' output norm is in Triton too.

    Remove when it has a PyTorch path.
    """
    if x.is_cuda:
        return forward(norm, x, gate)
    return sigmoid_gated_norm(x[0], gate, norm.weight, norm.eps)[None]


def replace_pooled_indexer(indexer: type) -> None:
    """SGLang's needs DeepGEMM, and is built without asking `dsa_indexer_cls`.

    Remove when an attention backend can name its indexer.
    """
    from sglang.srt.models import deepseek_v2

    if not hasattr(deepseek_v2, "IndexerKPool"):
        raise HookError("sglang.srt.models.deepseek_v2 has no IndexerKPool")
    deepseek_v2.IndexerKPool = indexer


LAUNCHER_HOOKS = (keep_states_for_the_radix_cache,)
WORKER_HOOKS = (
    pin_nothing_on_a_cpu,
    keep_windows_in_the_models_dtype,
    read_streams_without_tilelang,
    write_streams_without_tilelang,
    fuse_no_stream_steps,
    attend_linearly_on_a_cpu,
    clamp_in_any_dtype,
    Hook(
        "sglang.kernels.ops.attention.fla.fused_norm_gate:FusedRMSNormGated.forward",
        ("self", "x", "g", "residual", "prenorm", "residual_in_fp32"),
        _gated_norm_on_a_cpu,
    ),
)
