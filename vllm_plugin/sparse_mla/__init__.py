"""`--attention-backend TWINHULL_SPARSE_MLA`: sparse MLA, its cache write and its indexer."""
