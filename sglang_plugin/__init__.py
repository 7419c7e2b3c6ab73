"""twinhull for SGLang."""
