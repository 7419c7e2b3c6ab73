"""Keeping SGLang's DeepSeek V4 pool and server, without the kernels that they were made for."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from sglang_plugin import options
from sglang_plugin.compat.hooks import around
from sglang_plugin.compat.jet import replace_config
from sglang_plugin.flags import SPARSE_MLA_BACKEND
from shared_ops.models.families import DEEPSEEK_V4
from shared_ops.runtime.log import warn_once


def read_converted_configs() -> None:
    """sgl-project's fp8 conversions have a model type that neither SGLang nor transformers knows.

    Remove when SGLang reads them.
    """
    from sglang_plugin.v4.config import ConvertedConfig

    replace_config(ConvertedConfig)


@around("arg_groups.model_override_base:_invoke_provider", "fn", "server_args", "hf_config")
def keep_our_kernels(
    invoke: Callable[..., dict], provider: Callable[..., dict], server_args: Any, hf_config: Any
) -> dict:
    """SGLang sets its `dsv4` backend even over the user's, and FlashInfer's MXFP4 experts.

    Remove when it does so only where no backend has been chosen.
    """
    is_ours = options.current(server_args).attention_backend == SPARSE_MLA_BACKEND
    if is_ours and provider.__module__.endswith(".model_overrides.deepseek_v4"):
        return {}
    return invoke(provider, server_args, hf_config)


@around("arg_groups.overrides:_deepseek_v4_kv_cache_dtype", "view")
def keep_the_cache_dtype(resolve: Callable[[Any], dict], view: Any) -> dict:
    """SGLang's kernels read only fp8 rows, so it makes those the default.

    Remove when this pass runs only for SGLang's `dsv4` backend.
    """
    return {} if view.attention_backend == SPARSE_MLA_BACKEND else resolve(view)


@around("platforms.interface:reject_out_of_tree_path", "platform", "subsystem")
def admit_the_pool(reject: Callable[..., None], platform: Any, *, subsystem: str) -> None:
    """SGLang takes the pool to need CUDA, but only its writers do, and we call none of them.

    Remove when a platform can name its class for this pool.
    """
    if subsystem != "the DeepSeek-V4 KV pool":
        reject(platform, subsystem=subsystem)


@around(
    "mem_cache.deepseek_v4_memory_pool:DeepSeekV4SingleKVPool.create_buffer", "self", "num_pages"
)
def allocate_plain_rows(create: Callable[..., Any], pool: Any, *, num_pages: int) -> torch.Tensor:
    """The pool has only fp8 pages, and asserts on any other dtype.

    Remove when it follows --kv-cache-dtype.
    """
    if pool.dtype == torch.float8_e4m3fn:
        return create(pool, num_pages=num_pages)
    width = pool.qk_nope_head_dim + pool.qk_rope_head_dim
    pool.kv_cache_total_dim = width * pool.dtype.itemsize
    pool.bytes_per_page_padded = pool.page_size * pool.kv_cache_total_dim
    return torch.zeros(num_pages, pool.bytes_per_page_padded, dtype=torch.uint8, device=pool.device)


@around(
    "model_executor.pool_configurator:DSV4PoolConfigurator._get_paged_kv_bytes_per_token",
    *("self", "compress_ratio"),
)
def budget_plain_rows(fp8_bytes: Callable[..., float], self: Any, compress_ratio: int = 0) -> float:
    """The memory budget assumes fp8 pages too.

    Remove when it follows --kv-cache-dtype.
    """
    from sglang.srt.runtime_context import process_model_config

    if self.kv_cache_dtype_str == "fp8_e4m3":
        return fp8_bytes(self, compress_ratio)
    return self.attn_head_dim * process_model_config().dtype.itemsize


@around(
    "managers.tokenizer_manager:TokenizerManager._create_tokenized_object",
    *("self", "obj", "input_text", "input_ids", "input_embeds", "mm_inputs", "token_type_ids"),
)
def refuse_embeddings(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang would make up token ids for them, and the first layers pick experts by token id.

    Remove when a model can decline embeddings.
    """
    request = create(*args, **kwargs)
    given = getattr(request, "input_embeds", None), request.positional_embed_overrides
    if any(embeddings is not None for embeddings in given):
        raise ValueError(
            f"{DEEPSEEK_V4.name} takes no input_embeds or embed overrides: it picks experts by "
            "token id"
        )
    return request


@around(
    "entrypoints.openai.chat_encoding:resolve_chat_encoding_spec",
    *("hf_config", "tokenizer", "tool_call_parser"),
)
def start_without_the_chat_encoder(resolve: Callable[..., Any], **arguments: Any) -> str | None:
    """It is a compiled package, which an installation of SGLang without its dependencies lacks.

    The server would not start, even for completions. Remove when SGLang imports it at first use.
    """
    encoding = resolve(**arguments)
    if encoding != "dsv4" or find_spec("deepseek_recipe"):
        return encoding
    warn_once(
        f"sgl-deepseek-recipe is not installed, so chats with {DEEPSEEK_V4.name} need a template "
        "in the checkpoint or from --chat-template"
    )
    return None


FRONTEND_HOOKS = (refuse_embeddings, start_without_the_chat_encoder)
LAUNCHER_HOOKS = (keep_our_kernels, keep_the_cache_dtype)
WORKER_HOOKS = (admit_the_pool, allocate_plain_rows, budget_plain_rows)
