"""A gated delta net, which stands in for attention and keeps a state of fixed size."""

from dataclasses import replace

import numpy as np
from flax import nnx

from tpullm.errors import CheckpointError
from tpullm.kernels.operands import DeltaParams, DeltaSpec
from tpullm.layers.context import Context
from tpullm.layers.decoder import Mixer, Residual
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm
from tpullm.layers.sharding import UnevenSplit


class DeltaNet(Mixer):
    """Everything is laid out by key head, and a device holds a run of those."""

    rope = None

    def __init__(self, at: Loader, norm: Norm, spec: DeltaSpec, hidden_size: int) -> None:
        heads, keys, values = spec.key_heads, spec.key_heads * spec.key_dim, spec.key_heads * spec.group
        if spec.width < 2:
            raise CheckpointError("a delta net's convolution must be at least 2 tokens wide")
        if heads % at.num_shards:
            raise UnevenSplit(f"the delta net has {heads} key heads")

        def by_head(name: str, tensor: np.ndarray) -> np.ndarray:
            parts = np.split(tensor, [keys, 2 * keys]) if name == "in_proj_qkv" else [tensor]
            return np.concatenate([part.reshape(heads, -1, *tensor.shape[1:]) for part in parts], axis=1)

        def per_value_head(name: str) -> nnx.Param:
            return at.place([at.read(name, values).reshape(heads, -1)], ("heads", None), 0, np.float32)

        sizes = {"in_proj_qkv": heads * spec.channels, "in_proj_z": values * spec.value_dim}
        self.projection = Linear.load(at, Outputs(sizes, ("heads", None), 1, by_head), hidden_size)
        # These are tiny, and an error in a decay compounds.
        rates = Outputs({"in_proj_b": values, "in_proj_a": values}, ("heads", None), 1, by_head)
        self.rates = Linear.load(at.unquantized(), rates, hidden_size)
        taps = by_head("in_proj_qkv", at.read("conv1d.weight", heads * spec.channels, 1, spec.width)[:, 0])
        self.taps = at.place([taps.swapaxes(1, 2)], ("heads", None, None), 0, np.float32)
        self.log_rate, self.rate_bias = per_value_head("A_log"), per_value_head("dt_bias")
        self.gain = at.param("norm.weight", spec.value_dim)
        self.out = Linear.load(at, Outputs({"out_proj": hidden_size}), values * spec.value_dim, "heads")
        self.norm, self.spec = norm, replace(spec, key_heads=heads // at.num_shards)

    @property
    def cache_spec(self) -> DeltaSpec:
        return self.spec

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        norm, spec = self.norm.normalization, self.spec
        rates = self.rates(x, norm=norm).reshape(len(x), spec.key_heads, 2, spec.group)
        params = DeltaParams(self.taps[...], self.log_rate[...], self.rate_bias[...], self.gain[...])
        mixed = ctx.recur(spec, self.projection(x, norm=norm), rates, params)
        return self.out(mixed.reshape(len(x), -1), residual=x)
