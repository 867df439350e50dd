"""Mamba-2. It is laid out by key head, which Mamba calls a group, and a device holds a run of those.

With fewer key heads than devices, each is copied, and each copy serves a share of its value heads.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from tpullm.base.arguments import Checks
from tpullm.errors import CheckpointError
from tpullm.kernels.operands import Normalization
from tpullm.kernels.states import MambaParams, MambaSpec
from tpullm.layers.context import Context
from tpullm.layers.decoder import Residual, Tokenwise
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm, fused_or_applied
from tpullm.layers.recurrent import RecurrentMixer, read_taps
from tpullm.layers.sharding import TENSOR, UnevenSplit, summed
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import hollow


class Mamba(RecurrentMixer):
    spec: MambaSpec

    def __init__(
        self,
        at: Loader,
        norm: Norm,
        spec: MambaSpec,
        hidden_size: int,
        *,
        bias: bool,
        conv_bias: bool,
        after: Tokenwise | None = None,
    ) -> None:
        """The gated result is normalized with the `eps` of `norm`. `bias` is that of the two projections."""
        heads, stored = spec.key_heads * spec.group, max(spec.key_heads, at.num_shards)
        if stored % at.num_shards or stored % spec.key_heads or heads % stored:
            raise UnevenSplit(f"Mamba has {heads} heads in {spec.key_heads} groups")
        values, channels = heads * spec.value_dim, spec.key_heads * spec.channels
        on_one_device = replace(spec, key_heads=stored // at.num_shards, group=heads // stored)
        super().__init__(norm, on_one_device, heads, after)
        self.whole_spec, self.copies = spec, stored // spec.key_heads

        def vector(name: str, size: int) -> nnx.Param:
            return at.place([at.read(name, size)], ("heads",), 0, np.float32)

        def arrange(_: str, tensor: np.ndarray) -> np.ndarray:
            if at.is_abstract:  # joining the parts would allocate the whole matrix
                layout = projection_by_key_head(spec, stored, np.zeros(len(tensor), bool))
                return hollow((*layout.shape, *tensor.shape[1:]), tensor.dtype)
            return projection_by_key_head(spec, stored, tensor)

        outputs = Outputs({"in_proj": values + channels + heads}, ("heads", None), arrange=arrange)
        self.projection = Linear.load(at, outputs, hidden_size, bias=bias)
        taps = channels_by_key_head(spec, stored, read_taps(at / "conv1d", channels, spec.width))
        self.taps = at.place([taps.transpose(2, 0, 1)], (None, "heads", None), 0, np.float32)
        biases = [channels_by_key_head(spec, stored, at.read("conv1d.bias", channels))] if conv_bias else None
        self.conv_bias = at.place(biases, ("heads", None), 0, np.float32) if biases else None
        self.log_rate, self.step_bias, self.skip = (vector(name, heads) for name in ("A_log", "dt_bias", "D"))
        self.gain = vector("norm.weight", values)
        self.out = Linear.load(at, Outputs({"out_proj": hidden_size}), values, "heads", bias=bias)

    def mixed(self, x: Residual, ctx: Context) -> Float[Array, "tokens values"]:
        conv_bias = None if self.conv_bias is None else self.conv_bias[...]
        by_head = (param[...] for param in (self.log_rate, self.step_bias, self.skip))
        params = MambaParams(self.taps[...], conv_bias, *by_head)
        x, norm = fused_or_applied(self.norm, x)
        gated = ctx.recur(self.spec, self.projection(x, norm=norm), None, params)
        return self._normalized(gated.reshape(len(x), -1))

    def _normalized(self, x: Float[Array, "tokens values"]) -> Float[Array, "tokens values"]:
        """Normalize the values of each key head together, whichever devices hold them."""
        backend, eps, gain = self.out.backend, self.norm.normalization.eps, self.gain[...]
        if self.copies > 1:
            key_head = jax.lax.axis_index(TENSOR) // self.copies
            is_own = jnp.arange(self.whole_spec.key_heads) == key_head
            shares = jnp.where(is_own, jnp.square(x).mean(axis=1, keepdims=True) / self.copies, 0)
            return x * jax.lax.rsqrt(summed(shares, self.out.form.in_shards)[:, key_head, None] + eps) * gain
        if self.spec.key_heads == 1:
            return backend.norm(x, Normalization(eps, gain))
        by_key_head = x.reshape(len(x), self.spec.key_heads, -1)
        return backend.norm(by_key_head, Normalization(eps)).reshape(x.shape) * gain


def channels_by_key_head(spec: MambaSpec, stored: int, tensor: np.ndarray) -> np.ndarray:
    """Give the convolution's rows, which are x, B and C, a first axis of the `stored` key heads."""
    values, rest = spec.key_heads * spec.group * spec.value_dim, tensor.shape[1:]
    keys, queries = np.split(tensor[values:].reshape(2 * spec.key_heads, -1, *rest), 2)
    shared = [part.repeat(stored // spec.key_heads, axis=0) for part in (queries, keys)]
    return np.concatenate([*shared, tensor[:values].reshape(stored, -1, *rest)], axis=1)


def projection_by_key_head(spec: MambaSpec, stored: int, tensor: np.ndarray) -> np.ndarray:
    """Do the same for the input projection's, which are z, the convolution's and dt."""
    heads, rest = spec.key_heads * spec.group, tensor.shape[1:]
    gates, channels, steps = np.split(tensor, [heads * spec.value_dim, len(tensor) - heads])
    own = [part.reshape(stored, -1, *rest) for part in (gates, steps)]
    return np.concatenate([channels_by_key_head(spec, stored, channels), *own], axis=1)


def mamba_spec(config: ModelConfig, groups: int, heads: int, *sizes: int) -> MambaSpec:
    """`sizes` are those of a state, a head and the convolution. The config may limit the step size."""
    check, name = Checks(CheckpointError), config.name("time_step_limit")
    if heads % groups:
        raise CheckpointError(f"Mamba's {heads} heads cannot share {groups} groups evenly")
    limits = check.items(name, config.values.get("time_step_limit", (0, math.inf)), "two numbers")
    if len(limits) != 2:
        raise check.refuse(name, limits, "two numbers")
    least, largest = (math.inf if _is_infinite(limit) else check.number(name, limit, 0) for limit in limits)
    key_dim, value_dim, width = sizes
    return MambaSpec(groups, heads // groups, key_dim, value_dim, width, least, largest)


def _is_infinite(limit: object) -> bool:
    """JSON has no infinity, so files spell it in several ways."""
    return limit == {"__float__": "Infinity"} or (isinstance(limit, float) and limit > 1e30)
