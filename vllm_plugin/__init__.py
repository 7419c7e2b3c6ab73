"""twinhull for vLLM."""
