"""One replaced attribute of vLLM, with the reason for it and the signature it relies on."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shared_ops.runtime.patching import signature_mismatch


@dataclass(kw_only=True)
class Patch:
    target: str  # "module:attribute.path"
    parameters: tuple[str, ...]  # what the target takes, with `self` for a plain method
    replace: Callable[[Any], Any]  # the original -> what stands in its place
    reason: str
    removable_when: str
    _original: Any = field(default=None, init=False, repr=False)

    def mismatch(self) -> str | None:
        """How the installed vLLM differs from what the patch expects, or None."""
        if self._original is not None:  # it was checked before it was replaced
            return None
        return signature_mismatch(self.target, self.parameters)

    def apply(self) -> None:
        """Idempotent. Raises rather than patch something that has changed."""
        if self._original is not None:
            return
        if mismatch := self.mismatch():
            raise RuntimeError(f"twinhull cannot patch this vLLM: {mismatch}")
        owner, name = self._location()
        original = getattr(owner, name)
        setattr(owner, name, self.replace(original))
        self._original = original

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For a function or class of a module: replaced inside the block only."""
        self.apply()
        try:
            yield
        finally:
            setattr(*self._location(), self._original)
            self._original = None

    def _location(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        owner_path, _, name = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner_path}"), name
