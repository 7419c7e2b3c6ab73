"""DeepSeek V4 under `--attention-backend twinhull_sparse_mla`: our model, on SGLang's own pool."""
