"""The two functions that vLLM finds through entry points and calls in each of its processes."""

import os
import pkgutil
from importlib.util import find_spec

from shared_ops.runtime.host import setting_problems
from shared_ops.runtime.log import logger
from vllm_plugin import discovery, names
from vllm_plugin.compat.cpu_requests import CHECK_REQUESTS

_FEATURES = {
    "sparse_mla": "vllm_plugin.sparse_mla.registration:register",
    "jet_nemotron": "vllm_plugin.jet.registration:register",
    "encoder_attention": "vllm_plugin.encoder.registration:register",
}
_ANNOUNCED_VARIABLE = "_TWINHULL_VLLM_ANNOUNCED"

# Each feature that `register` has considered: None if it took, else the reason why not.
registrations: dict[str, str | None] = {}
failures: list[str] = []  # the features among them that raised


def platform() -> str | None:
    """The CPU platform's class, only where vLLM would otherwise have no device."""
    if discovery.vllm_is(discovery.SUPPORTED):
        # A spawned engine unpickles the backend's name before general plugins load.
        from vllm_plugin.sparse_mla.registration import register_backend_name

        register_backend_name()
    return None if discovery.reason_to_stay_off() else names.PLATFORM_CLASS


def register() -> None:
    """Registers each feature. One that fails is reported and left out; a bad setting stops vLLM."""
    if registrations:
        return
    if problems := setting_problems():
        raise ValueError(f"twinhull: {'. '.join(map(str, problems))}")
    left_out = _features_left_out()
    version_reason = discovery.version_refusal()
    registrations.update(dict.fromkeys(_FEATURES, version_reason))
    notices = [f"left out {', '.join(left_out)}: {version_reason}"] if left_out else []
    for feature, target in _FEATURES.items():
        if feature in left_out:
            continue
        try:
            # A feature may decline with a reason, such as a setting that turns it off.
            registrations[feature] = pkgutil.resolve_name(target)()
        except Exception as error:
            registrations[feature] = f"{type(error).__name__}: {error}"
            failures.append(feature)
            notices.append(f"left out {feature}: {registrations[feature]}")
    if not left_out:
        _prepare_cpu_platform()
    if notices:
        notices[-1] += ". Other models are not affected"
    _announce(notices if left_out else notices + _host_notices())


def _prepare_cpu_platform() -> None:
    from vllm.platforms import current_platform

    if discovery.is_ours(current_platform):
        CHECK_REQUESTS.apply()


def _features_left_out() -> list[str]:
    if discovery.vllm_is(discovery.SUPPORTED):
        return []
    kept = "encoder_attention" if discovery.vllm_is(discovery.ENCODER_ONLY) else None
    return [feature for feature in _FEATURES if feature != kept]


def _host_notices() -> list[str]:
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():  # vLLM is about to stop, and will not say why
        return [f"the CPU platform stays off: {problem}" for problem in discovery.device_problems()]
    if current_platform.is_out_of_tree() and not discovery.is_ours(current_platform):
        return [
            f"another plugin's platform ({type(current_platform).__name__}) is active, so the "
            f"CPU platform stays off and {names.SPARSE_MLA_BACKEND} is not available"
        ]
    if find_spec("triton") is None:
        return ["Triton is not installed, so only the slow reference operators can run"]
    return []


def _announce(notices: list[str]) -> None:
    """Once for a whole server: its child processes inherit the variable."""
    if notices and not os.environ.get(_ANNOUNCED_VARIABLE):
        os.environ[_ANNOUNCED_VARIABLE] = "1"
        logger.warning("twinhull: %s", "; ".join(notices))
