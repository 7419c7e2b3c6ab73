"""The `sglang` command with forked workers, so that SGLang is imported once instead of thrice."""

import multiprocessing
from unittest.mock import patch

if __name__ == "__main__":
    from sglang.cli.main import main

    multiprocessing.set_start_method("fork")
    with patch("multiprocessing.set_start_method"):
        main()
