"""The project's logger."""

import logging
from functools import cache

logger = logging.getLogger("twinhull")


@cache
def warn_once(message: str) -> None:
    """Log a warning the first time that this process meets it."""
    logger.warning("twinhull: %s", message)
