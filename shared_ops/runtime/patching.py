"""Looking at what a plugin is about to patch. Both plugins' compat/ folders use it."""

import inspect
import pkgutil
from collections.abc import Sequence


def signature_mismatch(target: str, parameters: Sequence[str]) -> str | None:
    """Why "module:attribute.path" is not a callable with these parameters, or None if it is."""
    try:
        found = tuple(inspect.signature(pkgutil.resolve_name(target)).parameters)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        return f"{target} cannot be inspected: {error}"
    if found != tuple(parameters):
        return f"{target} takes ({', '.join(found)}), not ({', '.join(parameters)})"
    return None
