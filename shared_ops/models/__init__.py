"""The model families that twinhull serves, and the layer steps that both engines run."""
