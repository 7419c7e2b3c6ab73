"""The twinhull platform: SGLang on PyTorch and Triton alone, on a CPU or a CUDA GPU."""
