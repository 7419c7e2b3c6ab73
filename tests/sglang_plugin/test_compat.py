"""Everything in compat/ still fits the installed SGLang."""

import json
import pkgutil
from importlib import import_module

import pytest

from sglang_plugin import compat
from sglang_plugin.compat.hooks import Hook, HookError, apply_hooks
from sglang_plugin.compat.platforms import DEVICE_PROBES
from shared_ops.runtime.patching import signature_mismatch

pytestmark = pytest.mark.slow

# What compat/ calls or replaces without wrapping it.
CALLED = {
    "plugins.hook_registry:HookRegistry._apply_target": ("target", "hooks"),
    "configs.model_config:_get_and_verify_dtype": ("config", "dtype"),
    "models.registry:import_model_classes": ("package_name", "strict"),
    "layers.moe.fused_moe_native:fused_moe_forward_native": ("layer", "dispatch_output"),
    **{f"platforms:{probe}": () for probe in DEVICE_PROBES.values()},
}
TABLES = {
    "hf_transformers.common:_CONFIG_REGISTRY": dict,
    "models.registry:ModelRegistry.models": dict,
    "layers.attention.vision:QKV_BACKEND_IMPL": dict,
    "layers.attention.vision:STRIDED_QKV_BACKENDS": frozenset,
}


def all_hooks():
    names = (module.name for module in pkgutil.iter_modules(compat.__path__))
    modules = [import_module(f"{compat.__name__}.{name}") for name in names]
    groups = [value for m in modules for name, value in vars(m).items() if name.endswith("HOOKS")]
    return [hook for group in groups for hook in group]


@pytest.mark.parametrize("hook", all_hooks(), ids=lambda hook: hook.target)
def test_hook_fits_its_target_and_gives_its_reason(hook):
    assert hook.mismatch() is None
    assert "Remove when" in " ".join(hook.wrapper.__doc__.split())


@pytest.mark.parametrize("target", CALLED)
def test_called_function_has_the_expected_signature(target):
    assert signature_mismatch(f"sglang.srt.{target}", CALLED[target]) is None


@pytest.mark.parametrize("target", TABLES)
def test_table_is_still_there(target):
    assert isinstance(pkgutil.resolve_name(f"sglang.srt.{target}"), TABLES[target])


def test_one_changed_target_keeps_every_hook_of_its_group_out():
    def shout(original, *args):
        return original(*args).upper()

    fits, changed = (Hook("json:detect_encoding", (name,), shout) for name in ("b", "data"))
    with pytest.raises(HookError, match=r"json:detect_encoding takes \(b\), not \(data\)"):
        apply_hooks([fits, changed])
    assert json.detect_encoding(b"{}") == "utf-8"
