"""The `Glue` of DeepSeek V3.2 and GLM-5."""

from typing import Any

from sglang_plugin import options
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.sparse_mla import WORKER_HOOKS
from sglang_plugin.sparse_mla import speculation
from sglang_plugin.sparse_mla.allowed import Allowed


def configure(server_args: Any) -> Allowed:
    config = options.model_config(server_args).hf_config
    return speculation.allowed_options(options.current(server_args), config)


def install() -> None:
    from sglang_plugin.sparse_mla.model import check_the_models

    apply_hooks(WORKER_HOOKS)
    check_the_models()


def create_backend(runner: Any) -> Any:
    from sglang_plugin.sparse_mla.backend import SparseMlaBackend

    return SparseMlaBackend(runner)
