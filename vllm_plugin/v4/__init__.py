"""DeepSeek V4 under `--attention-backend TWINHULL_SPARSE_MLA`."""
