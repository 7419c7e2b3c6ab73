"""A platform plugin that treats vLLM as vllm-ascend does, on the stand-in for torch_npu."""


def platform():
    return f"{__name__}_platform.VendorPlatform"


def register_layers():
    """What vllm-ascend's worker does once, before it builds the model."""
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

    class VendorAttention(MMEncoderAttention):
        pass

    CustomOp.register_oot(_decorated_op_cls=VendorAttention, name="MMEncoderAttention")
