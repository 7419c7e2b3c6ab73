from vllm.platforms.interface import Platform, PlatformEnum


class VendorPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "npu"
