"""Qwen's and Kimi's gated delta nets. They are laid out by key head, and a device holds a run of those."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpullm.kernels.states import DeltaParams, DeltaSpec, KdaSpec, Mixed
from tpullm.layers.context import Context
from tpullm.layers.decoder import Residual
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm, fused_or_applied
from tpullm.layers.recurrent import RecurrentMixer, read_taps
from tpullm.layers.sharding import UnevenSplit


class DeltaNet(RecurrentMixer):
    spec: DeltaSpec

    def __init__(
        self, at: Loader, norm: Norm, spec: DeltaSpec, hidden_size: int, *, fused: bool = False
    ) -> None:
        """With `fused`, the checkpoint has two projections in place of four, and they lie by key head."""
        heads, keys, values = spec.key_heads, spec.key_heads * spec.key_dim, spec.key_heads * spec.group
        super().__init__(norm, _on_one_device(at, spec), values)

        def by_head(name: str, tensor: np.ndarray) -> np.ndarray:
            parts = np.split(tensor, [keys, 2 * keys]) if name == "in_proj_qkv" else [tensor]
            return np.concatenate([part.reshape(heads, -1, *tensor.shape[1:]) for part in parts], axis=1)

        sizes = {"in_proj_qkv": heads * spec.channels, "in_proj_z": values * spec.value_dim}
        rates = {"in_proj_b": values, "in_proj_a": values}
        if fused:
            sizes, rates = {"in_proj_qkvz": sum(sizes.values())}, {"in_proj_ba": 2 * values}
        self.projection = Linear.load(at, Outputs(sizes, ("heads", None), 1, by_head), hidden_size)
        # These are tiny, and an error in a decay compounds.
        self.rates = Linear.load(at.unquantized(), Outputs(rates, ("heads", None), 1, by_head), hidden_size)
        taps = by_head("in_proj_qkv", read_taps(at / "conv1d", heads * spec.channels, spec.width))
        self.taps = at.place([taps.swapaxes(1, 2)], ("heads", None, None), 0, np.float32)
        self.log_rate = _by_key_head(at, spec, at.read("A_log", values))
        self.rate_bias = _by_key_head(at, spec, at.read("dt_bias", values))
        self.gain = at.param("norm.weight", spec.value_dim)
        self.out = Linear.load(at, Outputs({"out_proj": hidden_size}), values * spec.value_dim, "heads")

    def mixed(self, x: Residual, ctx: Context) -> Mixed:
        (x, norm), spec = fused_or_applied(self.norm, x), self.spec
        rates = self.rates(x, norm=norm).reshape(len(x), spec.key_heads, 2, spec.group)
        params = DeltaParams(self.taps[...], self.log_rate[...], self.rate_bias[...], self.gain[...])
        return ctx.recur(spec, self.projection(x, norm=norm), rates, params)


class KimiDeltaNet(RecurrentMixer):
    """Its decays and the gates of its outputs each come through a bottleneck of one head's size."""

    spec: KdaSpec

    def __init__(self, at: Loader, norm: Norm, spec: KdaSpec, hidden_size: int) -> None:
        heads, size = spec.key_heads, spec.key_dim
        super().__init__(norm, _on_one_device(at, spec), heads)

        def by_head(sizes: dict[str, int]) -> Outputs:
            return Outputs(sizes, ("heads", None), 1, lambda _, x: x.reshape(heads, -1, *x.shape[1:]))

        self.projection = Linear.load(at, by_head({f"{x}_proj": heads * size for x in "qkv"}), hidden_size)
        # These are small, and an error in a decay compounds.
        exact = at.unquantized()
        forget = exact.under("", "forget_gate", holding="dt_bias")
        self.betas = Linear.load(exact, by_head({"b_proj": heads}), hidden_size)
        self.decays_in = Linear.load(forget, Outputs({"f_a_proj": size}), hidden_size)
        self.decays = Linear.load(forget, by_head({"f_b_proj": heads * size}), size)
        self.gates_in = Linear.load(exact, Outputs({"g_a_proj": size}), hidden_size)
        self.gates = Linear.load(exact, by_head({"g_b_proj": heads * size}), size)
        if at.has("conv1d.weight"):  # as transformers holds them
            taps = np.split(read_taps(at / "conv1d", 3 * heads * size, spec.width), 3)
        else:
            taps = [read_taps(at / f"{x}_conv1d", heads * size, spec.width) for x in "qkv"]
        taps = [part.reshape(heads, size, -1).swapaxes(1, 2) for part in taps]
        self.taps = at.place(taps, ("heads", None, None), 2, np.float32)
        self.log_rate = _by_key_head(at, spec, forget.read("A_log", 1, 1, heads, 1))
        self.rate_bias = _by_key_head(at, spec, forget.read("dt_bias", heads * size))
        self.gain = at.param("o_norm.weight", size)
        self.out = Linear.load(at, Outputs({"o_proj": hidden_size}), heads * size, "heads")

    def mixed(self, x: Residual, ctx: Context) -> Mixed:
        x = self.norm(x)
        projected = jnp.concatenate([self.projection(x), self.gates(self.gates_in(x))], axis=2)
        rates = jnp.concatenate([self.betas(x), self.decays(self.decays_in(x))], axis=2)[..., None]
        params = DeltaParams(self.taps[...], self.log_rate[...], self.rate_bias[...], self.gain[...])
        return ctx.recur(self.spec, projected, rates, params)


def _on_one_device(at: Loader, spec: DeltaSpec) -> DeltaSpec:
    if spec.key_heads % at.num_shards:
        raise UnevenSplit(f"the delta net has {spec.key_heads} key heads")
    return replace(spec, key_heads=spec.key_heads // at.num_shards)


def _by_key_head(at: Loader, spec: DeltaSpec, tensor: np.ndarray) -> nnx.Param:
    return at.place([tensor.reshape(spec.key_heads, -1)], ("heads", None), 0, np.float32)
