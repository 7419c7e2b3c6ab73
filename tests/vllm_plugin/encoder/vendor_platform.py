from vllm.platforms.interface import Platform, PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class VendorPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "npu"

    @classmethod
    def get_supported_vit_attn_backends(cls):
        return list(AttentionBackendEnum)
