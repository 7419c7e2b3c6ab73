"""The names under which an engine stores a loaded model, as `--load-format sharded_state` does.

Users keep such files, so these names never change, whatever the mixer calls its parameters.
"""

from typing import Any

from torch import nn

from shared_ops.models.jet.mixer import JetMixer

_STORED_AS = {
    "in_proj.weight": "in_weight",
    "o_proj.weight": "out_weight",
    **{name: name for name in ("taps_weight", "taps_bias", "a_log", "dt_bias", "norm_weight")},
}


class StoredMixer(nn.Module):
    """Hands parameters to a mixer by their stored names.

    For tensorizer, which skips `state_dict` and registers each with the module at its stored path.
    """

    def __init__(self, mixer: JetMixer) -> None:
        super().__init__()
        self._submodule = mixer.get_submodule  # the mixer itself would become a child

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        own_name = {stored: own for own, stored in _STORED_AS.items()}[name]
        path, _, attribute = own_name.rpartition(".")
        self._submodule(path).register_parameter(attribute, param)


def keep_stored_names(model: nn.Module, below: str = "") -> None:
    """Use them in the whole model's `state_dict`. `below` goes between a layer's path and them."""
    stored = {
        f"{path}.{name}": f"{path}.{below}{stored_name}"
        for path, module in model.named_modules()
        if isinstance(module, JetMixer)
        for name, stored_name in _STORED_AS.items()
    }

    def renaming(names: dict[str, str]) -> Any:
        def hook(module: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
            for old, new in names.items():
                if prefix + old in state:
                    state[prefix + new] = state.pop(prefix + old)

        return hook

    model.register_state_dict_post_hook(renaming(stored))
    model.register_load_state_dict_pre_hook(renaming({new: old for old, new in stored.items()}))
