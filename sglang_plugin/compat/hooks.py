"""Wrapping one of SGLang's functions, with a check that it is still the function we knew."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from shared_ops.runtime.patching import signature_mismatch


class HookError(RuntimeError):
    """SGLang's code is not what a patch expects."""


@dataclass(frozen=True)
class Hook:
    target: str  # "module:attribute.path"
    parameters: tuple[str, ...]
    wrapper: Callable[..., Any]  # called as wrapper(original, *args, **kwargs)

    def mismatch(self) -> str | None:
        return signature_mismatch(self.target, self.parameters)


def around(target: str, *parameters: str) -> Callable[[Callable[..., Any]], Hook]:
    """Turn a wrapper into a Hook on `sglang.srt.<target>`. Its docstring gives the reason."""
    return lambda wrapper: Hook(f"sglang.srt.{target}", parameters, wrapper)


_applied: set[Hook] = set()


def apply_hooks(hooks: Iterable[Hook]) -> None:
    """Apply all of these hooks, each once, or raise before applying any."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

    pending = [hook for hook in hooks if hook not in _applied]
    if mismatches := [reason for hook in pending if (reason := hook.mismatch())]:
        raise HookError("; ".join(mismatches))
    for hook in pending:
        # The public apply_hooks() hides errors, and skips targets that another plugin has hooked.
        entry = (HookType.AROUND, hook.wrapper, HookSource("twinhull", "twinhull"))
        HookRegistry._apply_target(hook.target.replace(":", "."), [entry])
        _applied.add(hook)
