"""Reading GLM-5.3-Flash's config as transformers does. SGLang's own class has other defaults."""

from typing import Any

from sglang_plugin import options
from shared_ops.models.families import GLM_53_FLASH

_PARTS = ("text_config", "vision_config")


def settle_config(server_args: Any, overrides: dict[str, Any]) -> list[str]:
    """Completes SGLang's config, and `overrides` for its workers. Returns the faults."""
    from transformers import Glm5NextConfig, PreTrainedConfig

    model = options.model_config(server_args)
    stored, _ = Glm5NextConfig.get_config_dict(model.model_path, revision=model.revision)
    if missing := [part for part in _PARTS if not stored.get(part)]:
        return [f"no {part}" for part in missing]
    parts = {part: stored[part] | overrides.get(part, {}) for part in _PARTS}
    settled = Glm5NextConfig(**stored | overrides | parts)
    text = vars(settled.text_config)
    outside = [field for field, value in overrides.items() if text.get(field, value) != value]
    if faults := GLM_53_FLASH.settle(settled, outside):
        return faults

    skipped = {*vars(PreTrainedConfig()), *parts, "model_type", "quantization_config"}

    def complete(config: Any, reference: Any) -> dict[str, Any]:
        changed = {
            field: value
            for field, value in vars(reference).items()
            if field not in skipped and getattr(config, field, None) != value
        }
        config.update(changed)
        return changed

    for part in parts:
        changed = complete(getattr(model.hf_config, part), getattr(settled, part))
        overrides[part] = overrides.get(part, {}) | changed
    # SGLang reads some of the language model's fields from copies at the top.
    overrides |= complete(model.hf_config, settled.text_config) | complete(model.hf_config, settled)
    return []
