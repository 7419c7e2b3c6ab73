"""A mixture of SwiGLU experts whose weights may be quantised while the activations are not."""
