"""Requests that SGLang would admit, and that would then end its scheduler or get a wrong answer."""

from array import array
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import msgspec
import torch

_JSON_TYPES = (bool, int, float, str, list, dict)
_fields: Callable[[type], Any] = cache(msgspec.structs.fields)


def check_request(request: Any, model_config: Any) -> None:
    """Raises ValueError, which SGLang answers with a 400. `request` is tokenized."""
    params, session = request.sampling_params, getattr(request, "session_params", None)
    embeddings = getattr(request, "input_embeds", None)
    for options in filter(None, (request, params, session)):
        _check_types(options)
    if request.mm_inputs is None:  # an image's placeholders may lie past the vocabulary
        _check_tokens("the prompt", request.input_ids, model_config)
    _check_tokens("stop_token_ids", params.stop_token_ids, model_config)
    if not (request.input_ids or embeddings or session):
        raise ValueError("the prompt is empty")
    if getattr(request, "return_sampling_mask", False) and params.max_new_tokens == 0:
        raise ValueError("return_sampling_mask needs max_new_tokens of at least 1")
    if embeddings is not None or request.positional_embed_overrides is not None:
        if model_config.is_multimodal:
            raise ValueError("a multimodal model would ignore input_embeds and embed overrides")
        if session is not None:
            raise ValueError("a session does not take input_embeds or embed overrides")


def _check_tokens(name: str, tokens: Iterable[int] | None, model_config: Any) -> None:
    size = model_config.token_id_vocab_size
    for token in tokens or ():
        if not 0 <= token < size:
            raise ValueError(f"{name} has the token id {token}; the vocabulary is 0 to {size - 1}")


def _check_types(options: Any) -> None:
    """Some routes pass their JSON on unchecked, and the scheduler trusts the declared types."""
    for field in _fields(type(options)):
        if type(value := getattr(options, field.name)) in _JSON_TYPES:
            try:
                msgspec.convert(value, field.type)
            except msgspec.ValidationError as error:
                raise ValueError(f"{field.name} has a bad value: {error}") from None


def check_control_request(request: Any, args: Any) -> None:
    """For the routes that steer the server."""
    kind = type(request).__name__
    if kind == "ExpertDistributionReq" and args.expert_distribution_recorder_mode is None:
        raise ValueError("this route needs --expert-distribution-recorder-mode")
    if kind == "ReleaseMemoryOccupationReqInput" and not args.enable_memory_saver:
        raise ValueError("releasing memory needs a GPU and --enable-memory-saver")
    on_gpu_only = {"MEM", "CUDA_PROFILER", "RPD"}.intersection(
        getattr(request, "activities", None) or ()
    )
    if on_gpu_only and args.device == "cpu":
        raise ValueError(f"profiling {', '.join(sorted(on_gpu_only))} needs a GPU")


def embeddings_as_overrides(request: Any, model_config: Any) -> None:
    """Rewrites `input_embeds` as a prompt whose every position is overridden.

    SGLang takes `input_embeds` for the whole batch's, and fails if a neighbour brought tokens.
    """
    from sglang.srt.managers.embed_types import PositionalEmbeds

    if (rows := getattr(request, "input_embeds", None)) is None:
        return
    width = model_config.hidden_size
    if any(len(row) != width for row in rows):
        raise ValueError(f"each row of input_embeds must have {width} values")
    embeddings = torch.tensor(rows, dtype=torch.float32)
    if not embeddings.to(model_config.dtype).isfinite().all():
        raise ValueError(f"input_embeds has values that are not finite in {model_config.dtype}")
    request.positional_embed_overrides = PositionalEmbeds(embeddings, list(range(len(rows))))
    request.input_ids, request.input_embeds = array("q", [0] * len(rows)), None
