"""Random batches for the Jet operators, in guarded pools, with their float64 results."""

from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F

from shared_ops import dynamic_conv, gated_delta_rule
from shared_ops.jet import JetWeights, SequenceBatch, jet_core, projection_layout
from testbed.cases.jet_formulas import convolution, delta_rule, rms_norm
from tests.support.tensors import Guarded, relative_error

BACKENDS = ("reference", "triton")
JET_2B = {"heads": 12, "key_dim": 96, "value_dim": 256, "features": 384, "dtype": torch.bfloat16}
JET_4B = {"heads": 16, "key_dim": 128, "value_dim": 256, "features": 512, "dtype": torch.bfloat16}
# In relative norm: a few roundings to the narrowest dtype in play.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@dataclass(kw_only=True)
class Problem:
    """Sequence i has lengths[i] tokens. Slots that no sequence resumes from hold NaN."""

    lengths: list[int]
    device: torch.device
    slots: list[int] | None = None
    resumes: list[bool] | None = None
    padding: int = 0  # tokens after the last sequence
    heads: int = 2
    key_dim: int = 24
    value_dim: int = 20
    taps: int = 4
    features: int = 12
    dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int32
    gap: int = 0  # between the rows of inputs, and between slots
    ages_first: bool = False  # windows stored as [W − 1, channels]

    def __post_init__(self):
        count = len(self.lengths)
        self.slots = list(range(count, 0, -1)) if self.slots is None else self.slots
        self.resumes = [i % 2 == 0 for i in range(count)] if self.resumes is None else self.resumes
        self.bounds = list(accumulate(self.lengths, initial=0))
        self.tokens = self.bounds[-1] + self.padding
        self.channels = self.heads * self.value_dim
        self.batch = SequenceBatch(
            torch.tensor(self.bounds, dtype=self.index_dtype, device=self.device),
            torch.tensor(self.slots, dtype=self.index_dtype, device=self.device),
            torch.tensor(self.resumes, dtype=torch.bool, device=self.device),
        )
        self.guards = []
        self.make()
        self.initial = [pool.clone() for pool in self.pools]

    @property
    def options(self):
        return {name: getattr(self.batch, name) for name in SequenceBatch._fields[:3]}

    def reset(self):
        for pool, initial in zip(self.pools, self.initial, strict=True):
            pool.copy_(initial)

    def become(self, other):
        """Take another problem's batch, inputs and pools, into the same memory."""
        self.lengths, self.bounds = other.lengths, other.bounds
        self.slots, self.resumes, self.initial = other.slots, other.resumes, other.initial
        for mine, its in zip(
            (*self.batch[:3], *self.inputs), (*other.batch[:3], *other.inputs), strict=True
        ):
            mine.copy_(its)
        self.reset()

    def live(self):
        for i, (slot, resumes) in enumerate(zip(self.slots, self.resumes, strict=True)):
            if slot >= 0 and self.lengths[i]:
                yield slice(self.bounds[i], self.bounds[i + 1]), slot, resumes

    def guarded(self, values):
        self.guards.append(Guarded.holding(values.to(self.device), self.gap))
        return self.guards[-1].tensor

    def per_token(self, *shape, draw=torch.randn, dtype=None):
        """Padding tokens hold NaN."""
        values = torch.full((self.tokens, *shape), torch.nan)
        for rows, _, _ in self.live():
            values[rows] = draw(values[rows].shape)
        return self.guarded(values.to(dtype or self.dtype))

    def pool(self, *shape, dtype):
        values = torch.full(
            (max(self.slots, default=0) + 2 + (-1 in self.slots), *shape), torch.nan
        )
        for _, slot, resumes in self.live():
            if resumes:
                values[slot] = torch.randn(shape)
        return self.guarded(values.to(dtype))

    def state_pool(self):
        return self.pool(self.heads, self.value_dim, self.key_dim, dtype=self.state_dtype)

    def window_pool(self):
        if self.ages_first:
            return self.pool(self.taps - 1, self.channels, dtype=self.dtype).mT
        return self.pool(self.channels, self.taps - 1, dtype=self.dtype)

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)

    def generator(self):
        rows = self.channels * self.taps
        return self.random(rows, self.features, scale=self.features**-0.5), self.random(rows)

    def check(self, out):
        """The result and the pools are right, and nothing else was written."""
        tolerance = max(TOLERANCES[x.dtype] for x in (out, *self.pools))
        padding = torch.ones(self.tokens, dtype=torch.bool)
        untouched = torch.ones(len(self.pools[0]), dtype=torch.bool)
        for rows, slot, resumes in self.live():
            states = [
                p[slot].double() if resumes else torch.zeros_like(p[slot]).double()
                for p in self.initial
            ]
            expected, *states = self.exact(rows, *states)
            assert relative_error(out[rows], expected) < tolerance, f"tokens {rows}"
            for pool, state in zip(self.pools, states, strict=True):
                assert relative_error(pool[slot], state) < tolerance, f"slot {slot}"
            padding[rows], untouched[slot] = False, False
        assert (out[padding] == 0).all()
        for pool in self.pools:
            assert pool[untouched].isnan().all()
        for guard in self.guards:
            guard.assert_intact()


class DeltaRule(Problem):
    def make(self):
        self.inputs = [
            *(self.per_token(self.heads, d) for d in (self.key_dim, self.key_dim, self.value_dim)),
            self.per_token(self.heads, draw=lambda s: -(torch.rand(s) ** 8), dtype=torch.float32),
            self.per_token(self.heads, draw=torch.rand),
        ]
        self.pools = [self.state_pool()]

    def run(self, backend=None, rows=slice(None)):
        inputs = (x[rows] for x in self.inputs)
        return gated_delta_rule(*inputs, *self.pools, **self.options, backend=backend)

    def exact(self, rows, state):
        return delta_rule(*(x[rows] for x in self.inputs), state)


class Convolution(Problem):
    def make(self):
        self.inputs = [self.per_token(self.channels), self.per_token(self.features)]
        self.weights = self.generator()
        self.pools = [self.window_pool()]

    def run(self, backend=None, rows=slice(None)):
        inputs = (x[rows] for x in self.inputs)
        return dynamic_conv(*inputs, *self.weights, *self.pools, **self.options, backend=backend)

    def exact(self, rows, window):
        inputs = (x[rows].double() for x in self.inputs)
        return convolution(*inputs, *(w.double() for w in self.weights), window)


class Core(Problem):
    def make(self):
        self.layout = projection_layout(self.heads, self.key_dim, self.value_dim, self.features)
        self.inputs = [self.per_token(self.layout.width)]
        a_log, dt_bias = self.random(self.heads).float(), self.random(self.heads).float() - 4
        self.weights = JetWeights(
            *self.generator(), a_log, dt_bias, self.random(self.value_dim), 1e-5
        )
        self.pools = [self.window_pool(), self.state_pool()]
        self.out = self.guarded(
            torch.full((self.tokens, self.channels), torch.nan, dtype=self.dtype)
        )

    def run(self, backend=None, rows=slice(None)):
        arguments = self.inputs[0][rows], self.weights, *self.pools, self.batch
        return jet_core(*arguments, out=self.out[rows], backend=backend)

    def exact(self, rows, window, state):
        q, k, x, gate, features, decay, beta = (
            self.inputs[0][rows, part].double() for part in self.layout[:-1]
        )
        weight, bias, a_log, dt_bias, scale = (w.double() for w in self.weights[:-1])
        v, window = convolution(x, features, weight, bias, window)
        q, k, v = (part.view(len(x), self.heads, -1) for part in (F.silu(q), F.silu(k), v))
        g = -a_log.exp() * F.softplus(decay + dt_bias)
        out, state = delta_rule(q, k, v, g, beta.sigmoid(), state)
        return rms_norm(out, scale, self.weights.norm_eps).flatten(1) * F.silu(gate), window, state


KINDS = (DeltaRule, Convolution, Core)
