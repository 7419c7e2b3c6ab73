"""SGLang's launcher with forked workers, so that SGLang is imported once instead of thrice."""

import multiprocessing
import runpy
from unittest.mock import patch

if __name__ == "__main__":
    multiprocessing.set_start_method("fork", force=True)
    with patch("multiprocessing.set_start_method"):
        runpy.run_module("sglang.launch_server", run_name="__main__")
