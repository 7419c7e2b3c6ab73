"""The `sglang` command with workers forked instead of spawned: SGLang is imported once, not thrice."""

import multiprocessing
from unittest.mock import patch

if __name__ == "__main__":
    from sglang.cli.main import main

    multiprocessing.set_start_method("fork")
    with patch("multiprocessing.set_start_method"):
        main()
