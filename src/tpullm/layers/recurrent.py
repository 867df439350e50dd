"""What the mixers share that stand in for attention and keep a state of fixed size."""

import numpy as np
from jaxtyping import Array, Float

from tpullm.errors import CheckpointError
from tpullm.kernels.states import RecurrentSpec
from tpullm.layers.context import Context
from tpullm.layers.decoder import Mixer, Residual, Tokenwise, add_to_stream
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.layers.norms import Norm


class RecurrentMixer(Mixer):
    rope = None
    out: Linear
    """The output projection, which a subclass loads."""

    def __init__(
        self, norm: Norm, spec: RecurrentSpec, num_heads: int, after: Tokenwise | None = None
    ) -> None:
        """`num_heads` counts the heads of values on all devices, into which the site "z" is cut."""
        self.norm, self.spec, self.num_heads, self.after = norm, spec, num_heads, after

    @property
    def cache_spec(self) -> RecurrentSpec:
        return self.spec

    def __call__(self, x: Residual, ctx: Context) -> Residual:
        mixed = self.mixed(x, ctx).reshape(len(x), -1)
        if self.after is None:
            return self.out(mixed, residual=x)
        return add_to_stream(x, self.out(mixed), self.after)

    def mixed(self, x: Residual, ctx: Context) -> Float[Array, "tokens ..."]:
        """Normalize the stream, and compute what the output projection takes."""
        raise NotImplementedError


def read_taps(at: Loader, channels: int, width: int) -> Float[np.ndarray, "channels width"]:
    """Read the weights of a convolution that treats each channel alone."""
    if width < 2:
        raise CheckpointError(f"the convolution {at.module} must be at least 2 tokens wide")
    return at.read("weight", channels, 1, width)[:, 0]
