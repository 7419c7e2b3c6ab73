"""DeepSeek V3.2 and GLM-5: config rules, tensors, and the layer steps that both engines run."""
