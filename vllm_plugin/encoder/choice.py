"""Where the encoder override applies. It imports nothing that a vendor's plugin patches later."""

from shared_ops.runtime.settings import read_setting
from vllm_plugin import discovery
from vllm_plugin.names import ENCODER_VARIABLE


def reason_to_keep_vllms() -> str | None:
    """Why no layer will be ours, as far as can be told without asking for the NPU's name."""
    if read_setting(ENCODER_VARIABLE) == "off":
        return f"{ENCODER_VARIABLE} is off"
    if not (_wanted_without_a_310p() or _platform_is_ascend()):
        return f"this platform keeps vLLM's own unless {ENCODER_VARIABLE}=on"
    return None


def choose_override() -> type | None:
    """Our layer for this device, or None. Asking initialises an NPU, so only workers may."""
    from shared_ops.encoder.ascend_device import is_ascend_310p
    from vllm_plugin.encoder import layers

    if _platform_is_ascend() and is_ascend_310p():
        return layers.AscendMMEncoderAttention310
    return layers.TwinhullMMEncoderAttention if _wanted_without_a_310p() else None


def _wanted_without_a_310p() -> bool:
    from vllm.platforms import current_platform

    return read_setting(ENCODER_VARIABLE) == "on" or discovery.is_ours(current_platform)


def _platform_is_ascend() -> bool:
    from vllm.platforms import current_platform

    return current_platform.device_type == "npu"
