"""Rules for config fields, so that an engine computes what the model's reference computes.

An engine's model code has defaults of its own, and reads fields that the reference ignores. A
rule writes the reference's value where the config is silent, and names what cannot be honoured.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

# Takes a transformers config, which it may complete, and the names of the fields that the user
# overrode on the command line. Yields one phrase for each fault, starting with the field's name.
Rule = Callable[[Any, Collection[str]], Iterable[str]]


def default(**values: Any) -> Rule:
    """Fields that are honoured at any value, and what the reference takes in their absence."""

    def rule(config: Any, overridden: Collection[str]) -> Iterable[str]:
        for field, value in values.items():
            if getattr(config, field, None) is None:
                setattr(config, field, value)
        return ()

    return rule


def fixed(**values: Any) -> Rule:
    """Fields that are served at one value, which they are given if absent."""
    complete = default(**values)

    def rule(config: Any, overridden: Collection[str]) -> Iterator[str]:
        complete(config, overridden)
        for field, value in values.items():
            if (found := getattr(config, field)) != value:
                yield f"{field}={found!r} (it needs {value!r})"

    return rule


def unset(*fields: str) -> Rule:
    """Switches of other models, which an engine would obey. They must be absent, null or off."""

    def rule(config: Any, overridden: Collection[str]) -> Iterator[str]:
        for field in fields:
            if found := getattr(config, field, None):
                yield f"{field}={found!r} (the model has no such field)"

    return rule
