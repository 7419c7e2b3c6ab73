"""Plain PyTorch for the rest of a model, where an engine's GPU wheel has no CPU kernel."""
