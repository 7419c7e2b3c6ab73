"""Block-fp8 and MXFP4 experts on our weight-only operator, where SGLang has no kernel for them."""
