"""Jet-Nemotron written out token by token, sharing no code with the product."""

import json
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from safetensors.torch import load_file


def delta_rule(q, k, v, g, beta, state):
    """One sequence, in the state's dtype. Returns the outputs and the last state."""
    q, k, v, g, beta = (x.to(state.dtype) for x in (q, k, v, g, beta))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    out = torch.empty_like(v)
    for t in range(len(q)):
        state = g[t].exp()[:, None, None] * state
        error = v[t] - (state * k[t, :, None]).sum(-1)
        state = state + (beta[t, :, None] * error)[:, :, None] * k[t, :, None]
        out[t] = (state * q[t, :, None]).sum(-1) / q.shape[-1] ** 0.5
    return out, state


def convolution(x, features, weight, bias, window):
    """One sequence. `window` is [channels, W − 1]. Returns the outputs and the last window."""
    taps = F.linear(F.silu(features), weight, bias).view(len(x), x.shape[1], -1)
    out = torch.empty_like(x)
    for t in range(len(x)):
        inputs = torch.cat([window, x[t, :, None]], dim=1)
        out[t] = F.silu((taps[t] * inputs).sum(-1))
        window = inputs[:, 1:]
    return out, window


def rms_norm(x, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype) * weight


def jet_layer(x, tensor, block):
    """`tensor(name)` gives a weight by its name below `self_attn`."""

    def heads_of(part):
        return F.linear(x, tensor(f"{part}_proj.weight")).view(len(x), block["num_heads"], -1)

    generator = "dynamic_conv1d.kernel_generator"
    v = heads_of("v")
    convolved, _ = convolution(
        v.flatten(1),
        F.linear(x, tensor(f"{generator}.w1.weight")),
        tensor(f"{generator}.w2.weight"),
        tensor(f"{generator}.w2.bias"),
        x.new_zeros(v[0].numel(), block["conv_size"] - 1),
    )
    wide = torch.promote_types(x.dtype, torch.float32)
    step = F.softplus(heads_of("a")[..., 0].to(wide) + tensor("dt_bias"))
    out, _ = delta_rule(
        F.silu(heads_of("q")),
        F.silu(heads_of("k")),
        convolved.view_as(v),
        -tensor("A_log").to(wide).exp() * step,
        heads_of("b")[..., 0].sigmoid(),
        x.new_zeros(*v.shape[1:], block["head_dim"], dtype=wide),
    )
    normed = rms_norm(out.to(x.dtype), tensor("o_norm.weight"), float(block["norm_eps"]))
    return F.linear((normed * F.silu(heads_of("g"))).flatten(1), tensor("o_proj.weight"))


def rope_frequencies(config, size):
    """The angle that each pair turns by per token, and the factor on the rotation."""
    theta = config.get("rope_theta", 1e6)
    if not config.get("rope_scaling"):
        return theta ** (-torch.arange(0, size, 2) / size), 1
    from transformers import ROPE_INIT_FUNCTIONS, Qwen2Config  # as the authors' code does

    rope = config["rope_scaling"] | {"rope_theta": theta}
    limit = config["max_position_embeddings"]
    same_rope = Qwen2Config(head_dim=size, max_position_embeddings=limit, rope_parameters=rope)
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](same_rope)


def attention_layer(x, tensor, config, window):
    size = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    positions = torch.arange(len(x))
    frequencies, factor = rope_frequencies(config, size)
    angles = positions[:, None] * frequencies
    cos, sin = (angles.cos() * factor).to(x.dtype), (angles.sin() * factor).to(x.dtype)

    def heads_of(part):
        projected = F.linear(x, tensor(f"{part}_proj.weight"), tensor(f"{part}_proj.bias"))
        return projected.view(len(x), -1, size).transpose(0, 1)

    def rotated(heads):
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    distance = positions[:, None] - positions
    visible = (distance >= 0) & (distance < window)
    out = F.scaled_dot_product_attention(
        rotated(heads_of("q")), rotated(heads_of("k")), heads_of("v"), visible, enable_gqa=True
    )
    return F.linear(out.transpose(0, 1).flatten(1), tensor("o_proj.weight"))


class _InFp8(torch.overrides.TorchFunctionMode):
    """Rounds the operands of these weights' products: a scale for each weight, and each token."""

    def __init__(self, weights):
        super().__init__()
        self._weights = set(map(id, weights))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def rounded(x, largest):
            scale = largest.float().clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
            return ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)

        if function is F.linear and id(args[1]) in self._weights:
            x, weight, *bias = args
            x = rounded(x, x.abs().amax(-1, keepdim=True))
            args = x, rounded(weight, weight.abs().max()), *bias
        return function(*args, **kwargs or {})


def model_logprobs(folder, tokens, dtype=torch.float32, device="cpu", fp8=False):
    """[len(tokens), vocab] from the checkpoint in `folder`. Row i predicts token i + 1."""
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    weights = {name: tensor.to(device, dtype) for name, tensor in tensors.items()}
    projections = (w for name, w in weights.items() if name.endswith(("proj.weight", "w1.weight")))
    with torch.device(device), _InFp8(projections) if fp8 else nullcontext():
        return _logprobs(config, weights, tokens).cpu()


def _logprobs(config, weights, tokens):
    sections, eps = config["efficient_attention_config"], config["rms_norm_eps"]

    def below(prefix):
        return lambda name: weights[f"{prefix}.{name}"]

    embedding = weights["model.embed_tokens.weight"]
    x = embedding[torch.tensor(tokens)]
    for index, kind in enumerate(config["layer_types"]):
        layer, mixer = below(f"model.layers.{index}"), below(f"model.layers.{index}.self_attn")
        normed = rms_norm(x, layer("input_layernorm.weight"), eps)
        if kind == "jet":
            x = x + jet_layer(normed, mixer, sections["jet"])
        else:
            window = sections["swa"]["window_size"] if kind == "swa" else len(x)
            x = x + attention_layer(normed, mixer, config, window)
        normed = rms_norm(x, layer("post_attention_layernorm.weight"), eps)
        gate, up = (F.linear(normed, layer(f"mlp.{part}_proj.weight")) for part in ("gate", "up"))
        x = x + F.linear(F.silu(gate) * up, layer("mlp.down_proj.weight"))
    head = weights.get("lm_head.weight", embedding)  # transformers unties a head that differs
    return F.linear(rms_norm(x, weights["model.norm.weight"], eps), head).float().log_softmax(-1)
