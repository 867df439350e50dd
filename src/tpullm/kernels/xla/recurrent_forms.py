"""What each kind of recurrent layer computes between its projections."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from tpullm.kernels.states import (
    ConvParams,
    ConvSpec,
    DeltaParams,
    DeltaSpec,
    KdaSpec,
    MambaParams,
    MambaSpec,
    Mixed,
    Projected,
    Rates,
)
from tpullm.kernels.xla import head_rules
from tpullm.kernels.xla.recurrent import History, RowState

Keys = Float32[Array, "tokens key_heads 1 key_dim"]
ByValueHead = Float32[Array, "tokens key_heads group 1"]


class DeltaRule(NamedTuple):
    q: Keys
    k: Keys
    v: Mixed
    log_decay: Float32[Array, "tokens key_heads group decays"]
    beta: ByValueHead

    def step(self, state: RowState) -> tuple[RowState, Mixed]:
        return self.on_every_head(head_rules.delta_step, state)

    def chunk(self, state: RowState) -> tuple[RowState, Mixed]:
        return self.on_every_head(head_rules.delta_chunk, state)

    def on_every_head(self, rule: Callable, state: RowState) -> tuple[RowState, Mixed]:
        by_head = state.reshape(len(state), -1, self.k.shape[3], self.v.shape[3])
        by_head, out = _on_every_head(rule, by_head, 0, *self)
        return by_head.reshape(state.shape), out


class KdaRule(DeltaRule):
    def step(self, state: RowState) -> tuple[RowState, Mixed]:
        return self.on_every_head(head_rules.kda_step, state)

    def chunk(self, state: RowState) -> tuple[RowState, Mixed]:
        return self.on_every_head(head_rules.kda_chunk, state)


class MambaRule(NamedTuple):
    q: Keys
    k: Keys
    v: Mixed
    log_decay: ByValueHead

    def step(self, state: RowState) -> tuple[RowState, Mixed]:
        return self.on_every_head(head_rules.mamba_step, state)

    def chunk(self, state: RowState) -> tuple[RowState, Mixed]:
        return self.on_every_head(head_rules.mamba_chunk, state)

    def on_every_head(self, rule: Callable, state: RowState) -> tuple[RowState, Mixed]:
        by_head, out = _on_every_head(rule, state.reshape(*state.shape[:2], *self.v.shape[2:]), 1, *self)
        return by_head.reshape(state.shape), out


def delta_net(
    history: History, projected: Projected, rates: Rates, params: DeltaParams, spec: DeltaSpec
) -> Mixed:
    convolved = history.convolve(projected[..., : spec.channels], params.conv_weight.swapaxes(0, 1))
    q, k, v = jnp.split(jax.nn.silu(convolved)[:, :, None], [spec.key_dim, 2 * spec.key_dim], axis=3)
    q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(axis=3, keepdims=True) + 1e-6) for x in (q, k))
    forgetting = jax.nn.softplus(rates[:, :, 1:] + params.rate_bias.reshape(-1, spec.decays, spec.group))
    log_decay = -jnp.exp(params.log_rate)[..., None] * forgetting.swapaxes(2, 3)
    beta = jax.nn.sigmoid(rates[:, :, 0, :, None])
    rule = KdaRule if isinstance(spec, KdaSpec) else DeltaRule
    out = history.scan(rule(q * spec.key_dim**-0.5, k, v.reshape(-1, *spec.mixed_shape), log_decay, beta))
    return gated_norm(out, projected, params, spec)


def gated_norm(out: Mixed, projected: Projected, params: DeltaParams, spec: DeltaSpec) -> Mixed:
    out *= jax.lax.rsqrt(jnp.square(out).mean(axis=3, keepdims=True) + spec.eps) * params.gain
    activation = jax.nn.sigmoid if isinstance(spec, KdaSpec) else jax.nn.silu
    return out * activation(projected[..., spec.channels :]).reshape(out.shape)


def mamba(history: History, projected: Projected, rates: None, params: MambaParams, spec: MambaSpec) -> Mixed:
    x, gates, steps = jnp.split(projected, [spec.channels, projected.shape[2] - spec.group], axis=2)
    convolved = _biased(history.convolve(x, params.conv_weight), params.conv_bias)
    q, k, v = jnp.split(jax.nn.silu(convolved)[:, :, None], [spec.key_dim, 2 * spec.key_dim], axis=3)
    v = v.reshape(-1, *spec.mixed_shape)
    by_head = (params.log_rate, params.step_bias, params.skip)
    log_rate, step_bias, skip = (param.reshape(spec.key_heads, spec.group, 1) for param in by_head)
    steps = jax.nn.softplus(steps[..., None] + step_bias).clip(spec.least_step, spec.largest_step)
    out = history.scan(MambaRule(q, k, v * steps, -jnp.exp(log_rate) * steps)) + skip * v
    return out * jax.nn.silu(gates).reshape(out.shape)


def short_conv(
    history: History, projected: Projected, rates: None, params: ConvParams, spec: ConvSpec
) -> Mixed:
    input_gates, output_gates, x = jnp.split(projected, 3, axis=1)
    convolved = _biased(history.convolve(input_gates * x, params.conv_weight[:, None]), params.conv_bias)
    return (output_gates * convolved)[:, None]


FORMS: dict[str, Callable[..., Mixed]] = {
    DeltaSpec.operation: delta_net,
    KdaSpec.operation: delta_net,
    MambaSpec.operation: mamba,
    ConvSpec.operation: short_conv,
}


def _on_every_head(
    rule: Callable,
    state: Float32[Array, "key_heads _ _ value_dim"],
    group_axis: int,
    q: Keys,
    k: Keys,
    *by_value_head: Float32[Array, "tokens key_heads group _"],
) -> tuple[Float32[Array, "key_heads _ _ value_dim"], Mixed]:
    """Apply one of `head_rules`. Within a key head's state, the value heads lie along `group_axis`."""
    second_axes = [1] * len(by_value_head)
    over_group = jax.vmap(rule, (group_axis, None, None, *second_axes), (group_axis, 1))
    over_heads = jax.vmap(over_group, (0, 1, 1, *second_axes), (0, 1))
    return over_heads(state, q[:, :, 0], k[:, :, 0], *by_value_head)


def _biased(x: Float32[Array, "*shape"], bias: Float32[Array, "..."] | None) -> Float32[Array, "*shape"]:
    return x if bias is None else x + bias
