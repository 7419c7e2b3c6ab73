"""Speculative decoding: the checkpoint's own MTP layer, drafting one chain of tokens."""

from typing import Any

# The twinhull platform lacks SGLang's speculation kernels, and on CUDA this is untested.
# The tests turn it on, under Triton's interpreter.
OFFERED = False


def allowed_options(args: Any, config: Any) -> dict[str, tuple[Any, ...]]:
    """For `options.refuse_options`. `config` is the model's."""
    if args.speculative_algorithm is None:
        return {}
    has_mtp = getattr(config, "num_nextn_predict_layers", 0) == 1 and config.num_hidden_layers > 1
    if not has_mtp or not OFFERED:
        return {"speculative_algorithm": (None,)}
    return {
        "speculative_algorithm": ("EAGLE", "NEXTN"),
        "speculative_eagle_topk": (None, 1),  # a token map cannot describe a tree
        "speculative_draft_model_path": (None, args.model_path),
        "speculative_draft_attention_backend": (None,),
        "speculative_draft_kv_cache_dtype": (None,),
        "speculative_adaptive": (False,),
        "enable_multi_layer_eagle": (False,),
        "attn_dp_size": (None, 1),
        "pp_size": (1,),
    }
