"""The TWINHULL_ variables that choose among fixed values. docs/settings.md describes them."""

import os

# Each variable's values, the default first.
SETTINGS = {
    "TWINHULL_BACKEND": ("auto", "triton", "reference"),
    "TWINHULL_ENCODER_ATTENTION": ("auto", "on", "off"),
    "TWINHULL_ASCEND_PADDING": ("128", "16"),
    "TWINHULL_ASCEND_EXPONENTIAL": ("exact", "approximate"),
    "TWINHULL_JET_NEMOTRON": ("on", "off"),
    "TWINHULL_TRUST_PAGES": ("off", "on"),
}


def read_setting(variable: str) -> str:
    """The variable's value, in lower case. A typo is an error, never the default."""
    choices = SETTINGS[variable]
    value = os.environ.get(variable, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}; got {value!r}")
    return value


def trusts_pages() -> bool:
    """Whether the user vouches that every store and peer holds pages in this server's format."""
    return read_setting("TWINHULL_TRUST_PAGES") == "on"
