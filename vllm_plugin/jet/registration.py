"""Making Jet-Nemotron's config and model known to vLLM."""

from typing import TYPE_CHECKING

from shared_ops.models.families import JET_NEMOTRON
from vllm_plugin import cache_layouts
from vllm_plugin.compat import jet as compat
from vllm_plugin.compat.graphs import split_graphs_at
from vllm_plugin.compat.jet_scheduler import SKIP_QUIET_STEPS, warn_of_slow_scheduling
from vllm_plugin.sparse_mla.connectors import connector_names

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig

[ARCHITECTURE] = JET_NEMOTRON.architectures
LAYER_OP = "jet_layer"
_ONLINE_FP8 = ("fp8_per_tensor", "fp8")  # the second is its older name
# They cut a state up by the layout of Mamba2 or GDN, and raise at any other once it has loaded.
_RESHARDING_CONNECTORS = ("Nixl", "MoRIIO")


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
    scheduler, layer_types = config.scheduler_config, config.model_config.hf_config.layer_types
    requested = {
        "--speculative-config": config.speculative_config is not None,
        f"--quantization {method} (use fp8_per_tensor)": method not in (None, *_ONLINE_FP8),
        "--enable-lora with --quantization": lora and method,
        "--fully-sharded-loras": lora and lora.fully_sharded_loras,
        "layer_types without a jet layer": not config.model_config.hf_config.linear_layer_ids,
        "--offload-group-size": config.offload_config.prefetch.offload_group_size > 0,
        "--disable-hybrid-kv-cache-manager": scheduler.disable_hybrid_kv_cache_manager,
        "--prefix-match-unit with a swa layer": (
            config.cache_config.prefix_match_unit and "swa" in layer_types
        ),
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    refused = [option for option, is_requested in requested.items() if is_requested]
    refused += cache_layouts.unsupported(JET_NEMOTRON)
    return refused + _unsupported_connectors(config.kv_transfer_config)


def _unsupported_connectors(transfer: "KVTransferConfig | None") -> list[str]:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if transfer is None or not (names := list(connector_names(vars(transfer)))):
        return []
    reshards = any(name.startswith(_RESHARDING_CONNECTORS) for name in names)
    if not reshards and KVConnectorFactory.supports_hma_config(transfer):
        return []
    return [f"--kv-transfer-config with {' and '.join(names)} (it cannot move a jet layer's state)"]
