"""Names that vLLM is given as strings, so that nothing need be imported to use them."""

PLUGIN = "twinhull"
PLATFORM_CLASS = "vllm_plugin.cpu.platform.TwinhullPlatform"
SPARSE_MLA_BACKEND = "TWINHULL_SPARSE_MLA"
SPARSE_MLA_BACKEND_CLASS = "vllm_plugin.sparse_mla.backend.SparseMLABackend"
ENCODER_VARIABLE = "TWINHULL_ENCODER_ATTENTION"
# In torch.ops.twinhull:
INDEXER_OP = "vllm_select_keys"
LATENT_OP = "vllm_prepare_latents"
