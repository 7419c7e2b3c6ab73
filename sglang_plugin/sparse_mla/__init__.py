"""`--attention-backend twinhull_sparse_mla`: DeepSeek V3.2 and GLM-5 on our operators."""
