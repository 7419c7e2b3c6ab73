"""Speculative decoding, from the checkpoint's MTP layer or from n-grams: one chain of drafts."""

from typing import Any

import numpy as np

from sglang_plugin import options
from sglang_plugin.sparse_mla.allowed import Allowed

NGRAM = "NGRAM"
_MTP = ("EAGLE", "NEXTN")
_SGLANGS_BREADTH = 10


def configure(server_args: Any) -> Allowed:
    """A token map cannot describe a tree, so every option that would draft one is left out."""
    args, config = options.current(server_args), options.model_config(server_args).hf_config
    if args.speculative_algorithm is None:
        return {}
    has_mtp = getattr(config, "num_nextn_predict_layers", 0) == 1 and config.num_hidden_layers > 1
    allowed: Allowed = {"speculative_algorithm": (*(_MTP if has_mtp else ()), NGRAM)}
    if args.speculative_algorithm == NGRAM:
        if args.speculative_ngram_max_bfs_breadth == _SGLANGS_BREADTH:
            options.decide(server_args, speculative_ngram_max_bfs_breadth=1)
        return allowed | {"speculative_ngram_max_bfs_breadth": (1,)}
    return allowed | {
        "speculative_eagle_topk": (None, 1),
        "speculative_draft_model_path": (None, args.model_path),
        "speculative_draft_attention_backend": (None,),
        "speculative_draft_kv_cache_dtype": (None,),
        "speculative_draft_window_size": (None,),
        "speculative_adaptive": (False,),
        "enable_multi_layer_eagle": (False,),
    }


def longest_chains(tokens: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each request's tree of drafts down to its longest branch, and pads that with token 0.

    Args:
        tokens: [requests, drafts], each after its parent.
        masks: [requests, drafts, drafts]; a row marks a draft and its ancestors.
    """
    branches = masks[np.arange(len(masks)), masks.sum(-1).argmax(-1)] != 0
    first = np.argsort(~branches, axis=-1, kind="stable")
    return np.take_along_axis(tokens * branches, first, -1), np.tril(np.ones_like(masks))
