"""A Jet mixer between plain stand-ins for an engine's parallel linear layers."""

from torch import nn

from shared_ops.models.jet.mixer import JetMixer


def mixer_of(config, tp_size=1, tp_rank=0, **options):
    def linear(inputs, outputs, load):
        layer = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        layer.weight.weight_loader = load
        return layer

    def column(inputs, sizes, **unused):
        def load(weight, tensor, shard):
            parts = weight.split([size // tp_size for size in sizes])
            parts[shard].copy_(tensor.chunk(tp_size)[tp_rank])

        return linear(inputs, sum(sizes) // tp_size, load)

    def row(inputs, outputs, **unused):
        def load(weight, tensor):
            weight.copy_(tensor.chunk(tp_size, dim=1)[tp_rank])

        return linear(inputs // tp_size, outputs, load)

    options |= {"column": column, "row": row, "tp_size": tp_size, "tp_rank": tp_rank}
    return JetMixer(config.hidden_size, config.jet_block, prefix="self_attn", **options)


def load_mixer(mixer, tensors, path):
    """From the checkpoint's tensors below `path`."""
    for name, tensor in tensors.items():
        if name.startswith(f"{path}."):
            for route in mixer.routes(name.removeprefix(f"{path}."), tensor):
                parameter = mixer.get_parameter(route.parameter)
                parameter.weight_loader(parameter, route.tensor, *route.shard)
