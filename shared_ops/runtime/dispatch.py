"""Choosing an operator's backend, and saying why the others cannot run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from shared_ops.runtime.devices import ampere_refusal, gluon_refusal, is_hopper, triton_refusal
from shared_ops.runtime.log import warn_once
from shared_ops.runtime.settings import read_setting
from shared_ops.runtime.usage import note_usage

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)

# (device, dtype, **traits) -> why a backend cannot serve such a call, or None if it can.
# Every trait has a default, so that support can be queried without a call at hand.
Refusal = Callable[..., str | None]

_operators: dict[str, "Operator"] = {}
_CEILING = "TWINHULL_BACKEND"
_GLUON_BACKENDS = ("hopper", "ampere")


def _ruled_out(backend: str) -> bool:
    """Whether the user keeps `backend=None` from picking it."""
    ceiling = read_setting(_CEILING)
    if ceiling == "reference":
        return backend != "reference"
    return ceiling == "triton" and backend in _GLUON_BACKENDS


def kernel_refusal(device: torch.device) -> str | None:
    """Why `backend=None` gets the reference operators on this GPU, or None if it gets kernels.

    The reference reads tensors on the host, so a CUDA graph cannot hold it.
    """
    return f"{_CEILING} is reference" if _ruled_out("triton") else triton_refusal(device)


def _refuses_nothing(device: torch.device, dtype: torch.dtype, **traits: Any) -> None:
    return None


def _everywhere(device: torch.device) -> bool:
    return True


def _on_gpus(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass(frozen=True)
class Backend:
    name: str
    target: str  # "module:function", imported at first use
    refusal: Refusal = _refuses_nothing
    automatic: Callable[[torch.device], bool] = _everywhere  # may `backend=None` pick it here?

    @cached_property
    def function(self) -> Callable[..., Any]:
        module, _, name = self.target.partition(":")
        return getattr(import_module(module), name)


def reference_backend(target: str) -> Backend:
    return Backend("reference", target)


def triton_backend(
    target: str,
    dtypes: tuple[torch.dtype, ...] | None = None,
    refusal: Refusal = _refuses_nothing,
) -> Backend:
    """Portable Triton. The interpreter is slow, so on the CPU it runs only when named."""
    return Backend("triton", target, _refusing(triton_refusal, dtypes, refusal), _on_gpus)


def hopper_backend(
    target: str,
    dtypes: tuple[torch.dtype, ...] | None = None,
    refusal: Refusal = _refuses_nothing,
) -> Backend:
    """Gluon kernels for sm90."""
    return Backend("hopper", target, _refusing(gluon_refusal, dtypes, refusal), _gluon_runs)


def ampere_backend(
    target: str,
    dtypes: tuple[torch.dtype, ...] | None = None,
    refusal: Refusal = _refuses_nothing,
) -> Backend:
    """Gluon kernels with the instructions of sm80, which later GPUs have too."""
    return Backend("ampere", target, _refusing(ampere_refusal, dtypes, refusal), _on_gpus)


def _gluon_runs(device: torch.device) -> bool:
    if not is_hopper(device):
        return False
    if reason := gluon_refusal(device):
        warn_once(f"the hopper backend is off, so slower kernels run: {reason}")
    return reason is None


def _refusing(
    device_refusal: Callable[[torch.device], str | None],
    dtypes: tuple[torch.dtype, ...] | None,
    refusal: Refusal,
) -> Refusal:
    def refuse(device: torch.device, dtype: torch.dtype, **traits: Any) -> str | None:
        if reason := device_refusal(device):
            return reason
        if dtypes is not None and dtype not in dtypes:
            return f"its dtype must be {' or '.join(map(str, dtypes))}, not {dtype}"
        return refusal(device, dtype, **traits)

    return refuse


class Operator:
    """An operator's backends, fastest first."""

    def __init__(self, name: str, *backends: Backend) -> None:
        self.name = name
        self.backends = {backend.name: backend for backend in backends}
        self._selected: dict[tuple[Any, ...], tuple[str, Callable[..., Any]]] = {}
        _operators[name] = self

    def support(
        self, device: torch.device, dtype: torch.dtype, **traits: Any
    ) -> dict[str, str | None]:
        """Each backend's reason for refusing such a call; None for those that can run it."""
        return {name: b.refusal(device, dtype, **traits) for name, b in self.backends.items()}

    def choose(
        self, name: str | None, device: torch.device, dtype: torch.dtype, **traits: Any
    ) -> Backend:
        """The named backend, or the fastest that supports the call."""
        if name is None:
            return self._fastest(device, dtype, traits)
        if not isinstance(name, str) or name not in self.backends:
            known = ", ".join(self.backends)
            raise ValueError(f"backend must be one of {known} for {self.name}; got {name!r}")
        if reason := self.backends[name].refusal(device, dtype, **traits):
            raise ValueError(f"backend {name!r} cannot run {self.name}: {reason}")
        return self.backends[name]

    def select(
        self, name: str | None, device: torch.device, dtype: torch.dtype, **traits: Any
    ) -> Callable[..., Any]:
        """The chosen backend's function, ready to be called on tensors of this device.

        The choice is remembered, so traits take few values: never a token count.
        """
        if name is not None and not isinstance(name, str):
            self.choose(name, device, dtype)  # raises
        key = (name, device, dtype, *traits.items())
        if key not in self._selected:
            backend = self.choose(name, device, dtype, **traits)
            self._selected[key] = backend.name, _guarded(backend, device)
        chosen, function = self._selected[key]
        note_usage(self.name, chosen)
        return function

    def _fastest(self, device: torch.device, dtype: torch.dtype, traits: dict[str, Any]) -> Backend:
        refused = []
        for backend in self.backends.values():
            if _ruled_out(backend.name) or not backend.automatic(device):
                continue
            if reason := backend.refusal(device, dtype, **traits):
                refused.append(f"{backend.name}: {reason}")
                continue
            if refused and backend.name == "reference":
                warn_once(f"{self.name} runs on the slow reference backend ({'; '.join(refused)})")
            return backend
        raise ValueError(f"no backend can run {self.name} ({'; '.join(refused)})")


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device."""
    if device.index == torch.cuda.current_device():
        return nullcontext()
    return torch.cuda.device(device)


def _guarded(backend: Backend, device: torch.device) -> Callable[..., Any]:
    """The backend's function, shielded from the caller's autocast and current device."""
    if backend.name not in ("triton", *_GLUON_BACKENDS):
        if not torch.amp.is_autocast_available(device.type):
            return backend.function
        shield: Callable[[], Any] = partial(torch.autocast, device.type, enabled=False)
    elif _on_gpus(device) and torch.cuda.device_count() > 1:
        shield = partial(_made_current, device)
    else:
        return backend.function

    @wraps(backend.function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        with shield():
            return backend.function(*args, **kwargs)

    return guarded


def all_operators() -> list[Operator]:
    """Those of every folder that has a `backends.py`."""
    for path in sorted(Path(__file__).parents[1].glob("*/backends.py")):
        import_module(f"shared_ops.{path.parent.name}.backends")
    return list(_operators.values())
