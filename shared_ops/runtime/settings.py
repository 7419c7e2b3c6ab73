"""Reading settings from the environment. docs/settings.md lists them."""

import os


def read_choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    """The variable's value, in lower case. A typo is an error, never the default."""
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}; got {value!r}")
    return value
