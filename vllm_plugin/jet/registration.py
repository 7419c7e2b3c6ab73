"""Making Jet-Nemotron's config and model known to vLLM."""

from typing import TYPE_CHECKING

from shared_ops.models.families import JET_NEMOTRON
from vllm_plugin.compat import jet as compat
from vllm_plugin.compat.graphs import split_graphs_at
from vllm_plugin.compat.jet_scheduler import SKIP_QUIET_STEPS, warn_of_slow_scheduling

if TYPE_CHECKING:
    from vllm.config import VllmConfig

[ARCHITECTURE] = JET_NEMOTRON.architectures
LAYER_OP = "jet_layer"
_ONLINE_FP8 = ("fp8_per_tensor", "fp8")  # the second is its older name


def register() -> None:
    from vllm import ModelRegistry

    from shared_ops.hybrid import JetNemotronConfig

    if not SKIP_QUIET_STEPS.mismatch():  # it only saves time
        SKIP_QUIET_STEPS.apply()
    compat.register_config(JetNemotronConfig)
    compat.register_config_check(ARCHITECTURE, _configure)
    ModelRegistry.register_model(ARCHITECTURE, f"vllm_plugin.jet.model:{ARCHITECTURE}")


def _configure(config: "VllmConfig") -> None:
    """Runs for this model alone, before any worker starts."""
    model = config.model_config
    if refused := _unsupported_options(config) + JET_NEMOTRON.settle(model.hf_config):
        raise ValueError(f"twinhull: {JET_NEMOTRON.name} does not support {', '.join(refused)}")
    model.hf_config.check_tensor_parallel(config.parallel_config.tensor_parallel_size)
    split_graphs_at(f"twinhull::{LAYER_OP}")
    if mismatch := SKIP_QUIET_STEPS.mismatch():
        warn_of_slow_scheduling(mismatch)


def _unsupported_options(config: "VllmConfig") -> list[str]:
    from vllm import envs

    method, lora = config.model_config.quantization, config.lora_config
    requested = {
        "--speculative-config": config.speculative_config is not None,
        f"--quantization {method} (use fp8_per_tensor)": method not in (None, *_ONLINE_FP8),
        "--enable-lora with --quantization": lora and method,
        "--fully-sharded-loras": lora and lora.fully_sharded_loras,
        "layer_types without a jet layer": not config.model_config.hf_config.linear_layer_ids,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size > 0,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    return [option for option, is_requested in requested.items() if is_requested]
