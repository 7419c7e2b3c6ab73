"""GLM-5.3-Flash under `--attention-backend TWINHULL_SPARSE_MLA`."""
