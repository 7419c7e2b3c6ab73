"""The names that users give to SGLang's flags."""

from collections.abc import Sequence
from itertools import pairwise

PLATFORM = "twinhull"
SPARSE_MLA_BACKEND = "twinhull_sparse_mla"
ENCODER_BACKEND = "twinhull"
JET_VARIABLE = "TWINHULL_JET_NEMOTRON"


def flag_in(arguments: Sequence[str]) -> str | None:
    """The first flag on this command line that selects one of our backends."""
    words = (word for argument in arguments for word in argument.split("=", 1))
    for flag, value in pairwise(words):
        if flag.endswith("attention-backend") and value in (SPARSE_MLA_BACKEND, ENCODER_BACKEND):
            return f"{flag} {value}"
    return None
