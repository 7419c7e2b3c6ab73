"""On the twinhull platform, a request that fails gets an error, and the server goes on.

SGLang's scheduler exits at any exception. So bad input is refused before it gets there, and what
shows only later is turned into that request's own error.
"""

import re
import sys
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import torch

from sglang_plugin.compat.hooks import around
from sglang_plugin.options import current
from sglang_plugin.platforms.request_checks import (
    check_control_request,
    check_request,
    embeddings_as_overrides,
)
from shared_ops.runtime.log import logger

_FAILED = -1  # in place of a token
_NO_TOKEN = (
    "no token can be sampled: the grammar, min_new_tokens, penalties and temperature leave none, "
    "or the model's logits are not finite"
)


@around(
    "managers.tokenizer_manager:TokenizerManager._create_tokenized_object",
    *("self", "obj", "input_text", "input_ids", "input_embeds", "mm_inputs", "token_type_ids"),
)
def check_before_sending(
    create: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any
) -> Any:
    """Every route that runs the model passes here, and SGLang leaves some values unchecked.

    Remove when a platform can check a request, as it can in vLLM.
    """
    request = create(manager, *args, **kwargs)
    check_request(request, manager.model_config)
    embeddings_as_overrides(request, manager.model_config)
    return request


@around("managers.communicator:FanOutCommunicator.__call__", "self", "obj")
def check_before_steering(send: Callable[..., Any], communicator: Any, obj: Any) -> Any:
    """The scheduler raises at a control request that its flags or its device cannot serve.

    Remove when it answers with a failure.
    """
    from sglang.srt.runtime_context import get_server_args

    check_control_request(obj, current(get_server_args()))
    return send(communicator, obj)


@around(
    "multimodal.processors.executor:MultimodalProcessorExecutor._run",
    *("self", "function", "args", "kwargs"),
)
def report_missing_media(run: Callable[..., Any], *args: Any) -> Any:
    """A processor that runs out of images raises what asyncio cannot deliver, so the request hangs.

    Remove when SGLang counts the placeholders first.
    """
    try:
        return run(*args)
    except StopIteration as error:
        raise ValueError("the prompt has more media placeholders than inputs") from error


def answer_bad_input_with_its_cause() -> None:
    """Several routes let a parsing error escape, as a 500 that says nothing.

    Remove when they catch them.
    """
    from fastapi.responses import JSONResponse

    def answer(request: Any, error: Exception) -> JSONResponse:
        logger.error("twinhull: %s failed", request.url.path, exc_info=error)
        message = f"{type(error).__name__}: {error}"
        return JSONResponse({"error": {"message": message}}, HTTPStatus.BAD_REQUEST)

    if http_server := sys.modules.get("sglang.srt.entrypoints.http_server"):  # not in sgl.Engine
        for kind in (ValueError, TypeError, IndexError, OverflowError, re.error):
            http_server.app.add_exception_handler(kind, answer)


@around("constrained.xgrammar_backend:_apply_token_bitmask", "logits", "vocab_mask")
def mask_dense_rows(apply: Callable[..., None], logits: torch.Tensor, mask: torch.Tensor) -> None:
    """On a GPU, SGLang takes a row's width for its stride, and so masks the wrong tokens.

    The two differ for a float32 model whose vocabulary is padded. Remove when it reads the stride.
    """
    dense = logits.contiguous()
    apply(dense, mask)
    if dense is not logits:
        logits.copy_(dense)


@around(
    "layers.sampler:Sampler.forward",
    *("self", "logits_output", "sampling_info", "return_logprob", "top_logprobs_nums"),
    *("token_ids_logprobs", "positions", "logprob_logits"),
)
def mark_rows_without_a_token(
    forward: Callable[..., Any], sampler: Any, output: Any, info: Any, *args: Any, **kwargs: Any
) -> Any:
    """If a row has no distribution, sampling raises for the whole batch, and argmax answers 0.

    Remove when SGLang aborts that row's request.
    """
    facts = info.facts
    if facts.all_greedy and not (facts.grammar or facts.penalties):  # spared the sync
        return forward(sampler, output, info, *args, **kwargs)
    logits = output.next_token_logits
    best = (logits / info.temperatures).amax(dim=-1)
    output.twinhull_failed_rows = failed = torch.nonzero(~best.isfinite()).flatten().tolist()
    if not failed:
        return forward(sampler, output, info, *args, **kwargs)
    logits[failed] = 0
    tokens = forward(sampler, output, info, *args, **kwargs)
    if _is_pipelined():
        tokens[failed] = _FAILED
    return tokens


def _is_pipelined() -> bool:
    """Then only the tokens reach every stage. Otherwise the next step may be reading them."""
    from sglang.srt.runtime_context import get_parallel

    return get_parallel().pp_size > 1


@around("managers.scheduler:Scheduler.process_batch_result", "self", "batch", "result")
def abort_marked_rows(process: Callable[..., Any], scheduler: Any, batch: Any, result: Any) -> Any:
    """The sampler does not know the requests of its rows.

    Remove when `mark_rows_without_a_token` goes.
    """
    from sglang.srt.managers.req_types import FINISH_ABORT

    failed = getattr(getattr(result, "logits_output", None), "twinhull_failed_rows", [])
    if _is_pipelined() and (tokens := getattr(result, "next_token_ids", None)) is not None:
        failed = torch.nonzero(tokens == _FAILED).flatten().tolist()
        result.next_token_ids = tokens.clamp(min=0)
    if failed and batch.forward_mode.is_decode():
        # A grammar rejects the stand-in token here, with an error that ours must replace.
        scheduler.batch_result_processor.resolve_output_ids(result, batch)
    for row in failed:
        batch.reqs[row].to_finish = FINISH_ABORT(_NO_TOKEN, HTTPStatus.BAD_REQUEST)
    return process(scheduler, batch, result)


FRONTEND_HOOKS = (check_before_sending, check_before_steering, report_missing_media)
WORKER_HOOKS = (mask_dense_rows, mark_rows_without_a_token, abort_marked_rows)
