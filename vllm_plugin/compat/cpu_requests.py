"""Checking each request on the CPU platform, where the engine ends at a worker's first error."""

from collections.abc import Callable
from typing import Any

from vllm_plugin.compat.patch import Patch


def _check_each(process_inputs: Callable[..., Any]) -> Callable[..., Any]:
    from vllm_plugin.cpu.request_checks import check_request

    def process(processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(processor, *args, **kwargs)
        check_request(request, processor.model_config.get_vocab_size())
        return request

    return process


CHECK_REQUESTS = Patch(
    target="vllm.v1.engine.input_processor:InputProcessor.process_inputs",
    parameters=(
        *("self", "request_id", "prompt", "params", "supported_tasks", "arrival_time"),
        *("lora_request", "tokenization_kwargs", "trace_headers", "priority"),
        *("data_parallel_rank", "resumable", "session_id", "kv_hints"),
    ),
    replace=_check_each,
    reason=(
        "`Platform.validate_request` knows no model, and runs before bad words are tokenized and "
        "the model's stop tokens are added."
    ),
    removable_when="vLLM checks its sampler's limits before it admits a request.",
)
PATCHES = [CHECK_REQUESTS]
