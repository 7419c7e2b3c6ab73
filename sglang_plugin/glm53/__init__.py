"""GLM-5.3-Flash under `--attention-backend twinhull_sparse_mla`."""
