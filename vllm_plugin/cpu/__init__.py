"""The platform that lets vLLM's ordinary CUDA wheel serve on a host without a device."""
