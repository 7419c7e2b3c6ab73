"""The shared Jet-Nemotron config, with the attributes from which SGLang sizes its pools."""

from dataclasses import asdict

from sglang.srt.configs import mamba_utils
from sglang.srt.runtime_context import get_parallel

from sglang_plugin.compat.jet import served_dtype
from shared_ops import hybrid

_POOL_OF_LAYER = {"attn": 0, "swa": 1, "jet": None}  # SGLang's codes for its two key pools


class JetNemotronConfig(hybrid.JetNemotronConfig):
    has_no_defaults_at_init = True

    @property
    def mamba2_cache_params(self) -> mamba_utils.Mamba2CacheParams:
        dtype = hybrid.mamba2_state_dtype(self, model_dtype=served_dtype(self))
        ours = self.cache_params(get_parallel().attn_tp_size, dtype=dtype)
        return mamba_utils.Mamba2CacheParams(
            shape=mamba_utils.Mamba2StateShape(
                **asdict(ours.shape), ssm_state_size=ours.shape.ssm_state_size
            ),
            layers=ours.layers,
            dtype=mamba_utils.Mamba2StateDType(conv=dtype.conv, temporal=dtype.temporal),
        )

    @property
    def is_hybrid_swa(self) -> bool:
        """Gives the window layers a pool of their own, which frees keys behind the window."""
        return {"attn", "swa"} <= set(self.layer_types or ())

    @property
    def hybrid_layer_pattern(self) -> list[int | None]:
        return [_POOL_OF_LAYER[kind] for kind in self.layer_types or ()]

    @property
    def sliding_window_size(self) -> int | None:
        windows = map(self.attention_window, self.full_attention_layer_ids)
        return next(filter(None, windows), None)
