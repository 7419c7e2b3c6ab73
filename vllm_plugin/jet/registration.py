"""Making Jet-Nemotron's config and model known to vLLM."""

from typing import TYPE_CHECKING

from vllm_plugin.compat import jet as compat
from vllm_plugin.compat.graphs import split_graphs_at
from vllm_plugin.compat.jet_scheduler import SKIP_QUIET_STEPS

if TYPE_CHECKING:
    from vllm.config import VllmConfig

ARCHITECTURE = "JetNemotronForCausalLM"
LAYER_OP = "jet_layer"


def register() -> None:
    from vllm import ModelRegistry

    from shared_ops.hybrid import JetNemotronConfig

    SKIP_QUIET_STEPS.apply()
    compat.register_config(JetNemotronConfig)
    compat.register_config_check(ARCHITECTURE, _configure)
    ModelRegistry.register_model(ARCHITECTURE, f"vllm_plugin.jet.model:{ARCHITECTURE}")


def _configure(config: "VllmConfig") -> None:
    """Runs for this model alone, before any worker starts."""
    from vllm import envs

    requested = {
        "--speculative-config": config.speculative_config is not None,
        "quantized weights": config.model_config.quantization is not None,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    if refused := [option for option, is_requested in requested.items() if is_requested]:
        raise ValueError(f"twinhull's Jet-Nemotron does not support {', '.join(refused)}")
    config.model_config.hf_config.check_tensor_parallel(config.parallel_config.tensor_parallel_size)
    split_graphs_at(f"twinhull::{LAYER_OP}")
