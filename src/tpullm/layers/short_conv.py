"""A short convolution between two gates, as LFM2 has it. A device holds a run of its channels."""

import numpy as np

from tpullm.kernels.states import ConvParams, ConvSpec, Mixed
from tpullm.layers.context import Context
from tpullm.layers.decoder import Residual
from tpullm.layers.linear import Linear, Outputs
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm, fused_or_applied
from tpullm.layers.recurrent import RecurrentMixer, read_taps


class ShortConv(RecurrentMixer):
    def __init__(self, at: Loader, norm: Norm, size: int, width: int, *, bias: bool) -> None:
        def in_thirds(_: str, tensor: np.ndarray) -> np.ndarray:
            return tensor.reshape(3, size, *tensor.shape[1:])

        super().__init__(norm, ConvSpec(size // at.num_shards, width), num_heads=1)
        outputs = Outputs({"in_proj": 3 * size}, (None, "heads"), arrange=in_thirds)
        self.projection = Linear.load(at, outputs, size, bias=bias)
        self.taps = at.place([read_taps(at / "conv", size, width).T], (None, "heads"), 0, np.float32)
        self.bias = at.place([at.read("conv.bias", size)], ("heads",), 0, np.float32) if bias else None
        self.out = Linear.load(at, Outputs({"out_proj": size}), size, "heads", bias=bias)

    def mixed(self, x: Residual, ctx: Context) -> Mixed:
        params = ConvParams(self.taps[...], None if self.bias is None else self.bias[...])
        x, norm = fused_or_applied(self.norm, x)
        return ctx.recur(self.spec, self.projection(x, norm=norm), None, params)
