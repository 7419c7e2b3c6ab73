"""DeepSeek V4: its config rules, its tensors, and the layers that both engines run."""
