"""The shape that every vision tower has: a stem, blocks, and mergers that turn patches into tokens.

Patches are ordered so that the square of them that becomes one token lies together.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from tpullm.errors import CheckpointError
from tpullm.kernels.operands import ACTIVATIONS
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.layers.mlp import MLP
from tpullm.layers.norms import LayerNorm, Norm
from tpullm.layers.rope import Rotation
from tpullm.layers.windows import Windows
from tpullm.weights.config import ModelConfig
from tpullm.weights.matrices import Matrix, read_matrix
from tpullm.weights.vision import Patching

Patches = UInt8[np.ndarray | Array, "patches values"]
Grid = Int[np.ndarray | Array, "2"]
"""A picture's rows and columns of patches."""
Stream = Float[Array, "rows width"]
"""A tower's residual stream, in float32."""


class BlockInputs(NamedTuple):
    """A stem works these out once, for all the blocks."""

    rotation: Rotation | None = None
    num_live: Int[Array, ""] | None = None
    """This many rows are not padding, in a tower whose pictures vary in size."""
    windows: Windows | None = None


Stem = Callable[[Patches, Grid], tuple[Stream, BlockInputs]]
"""A module that normalizes and embeds the patches."""
Merger = Callable[[Stream], Float[Array, "tokens hidden"]]
"""A module that gives one level of the features."""
QKV_APART = {"q_proj": 1, "k_proj": 1, "v_proj": 1}


class Block(nnx.Module):
    def __init__(
        self, norms: Sequence[Norm], qkv: Linear, out: Linear, mlp: MLP, *, windowed: bool = False
    ) -> None:
        """`qkv` gives [rows, 3, heads, head_dim]. A `windowed` block attends within the stem's windows."""
        self.attention_norm, self.mlp_norm = norms
        self.qkv, self.out, self.mlp, self.windowed = qkv, out, mlp, windowed

    def __call__(self, x: Stream, block_inputs: BlockInputs) -> Stream:
        q, k, v = jnp.unstack(self.qkv(self.attention_norm(x)), axis=1)
        if block_inputs.rotation is not None:
            q, k = block_inputs.rotation.apply(q, k)
        q, k, v = (part.astype(self.qkv.dtype) for part in (q * q.shape[-1] ** -0.5, k, v))
        if self.windowed:
            assert block_inputs.windows is not None
            mixed = block_inputs.windows.attend(q, k, v)
        else:
            mixed = self.qkv.backend.full_attention(q, k, v, block_inputs.num_live)
        x = self.out(mixed.reshape(len(x), -1), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Tower(nnx.Module):
    def __init__(
        self,
        patching: Patching,
        stem: Stem,
        blocks: Sequence[Block],
        merger: Merger,
        deepstack: Sequence[tuple[int, Merger]] = (),
    ) -> None:
        """Each of `deepstack` gives a further level of features, from the output of the block it names."""
        self.patching, self.stem, self.blocks = patching, stem, nnx.List(blocks)
        self.mergers = nnx.List([merger, *(level_merger for _, level_merger in deepstack)])
        self.sources = (len(blocks) - 1, *(index for index, _ in deepstack))

    @property
    def num_levels(self) -> int:
        return len(self.sources)


def places(count: int, grid: Grid, merge: int) -> Int[Array, "2 patches"]:
    """Return the row and the column of each patch."""
    token, within = jnp.divmod(jnp.arange(count), merge**2)
    return jnp.stack(jnp.divmod(token, grid[1] // merge)) * merge + jnp.stack(jnp.divmod(within, merge))


def centred(patches: Patches) -> Float[Array, "patches values"]:
    """Scale pixels to the range from -1 to 1."""
    return patches.astype(jnp.float32) / 127.5 - 1


def load_linear(
    at: Loader, out_size: int, in_size: int, axes: tuple[str, str] = ("hidden", "hidden"), *, bias: bool
) -> Linear:
    out_axis, in_axis = axes
    matrix = read_matrix(at, out_size, in_size, at.shards_along(in_axis), bias=bias, seldom_quantized=True)
    return Linear(at, [matrix], (out_axis,), in_axis)


def load_convolution(at: Loader, width: int, *kernel: int, bias: bool = True) -> Linear:
    """Load a convolution whose stride is its size, which is a matmul with each patch."""
    weight = at.read("weight", width, 3, *kernel).reshape(width, -1)
    return Linear(at, [Matrix(weight, bias=at.read("bias", width) if bias else None)], ("hidden",))


def load_mlp(up: Loader, down: Loader, sizes: tuple[int, int, int], activation: str, *, bias: bool) -> MLP:
    """`sizes` are those of the input, the middle and the output."""
    first, middle, last = sizes
    widen = load_linear(up, middle, first, ("mlp", "hidden"), bias=bias)
    return MLP(widen, activation, load_linear(down, last, middle, ("hidden", "mlp"), bias=bias))


def load_gated_mlp(at: Loader, width: int, size: int, activation: str) -> MLP:
    """Load a gated MLP with biases. Each device holds the whole of one that they cannot share evenly."""
    axis = "hidden" if size % at.num_shards else "mlp"
    read = partial(read_matrix, bias=True, seldom_quantized=True)
    gate_up = [read(at / name, size, width)[None] for name in ("gate_proj", "up_proj")]
    down = read(at / "down_proj", width, size, at.shards_along(axis))
    widen = Linear(at, gate_up, (None, axis), gated=True)
    return MLP(widen, activation, Linear(at, [down], ("hidden",), axis, outliers=True))


def load_attention(
    at: Loader, inputs: Mapping[str, int], output: str, width: int, heads: int, adjacent_pairs: bool = False
) -> tuple[Linear, Linear]:
    """Load the projections into and out of attention. `inputs` says how many of q, k and v each holds.

    With `adjacent_pairs` the checkpoint's RoPE pairs neighbouring dimensions, so they are reordered.
    """
    if width % heads:
        raise CheckpointError(f"the vision tower's width of {width} cannot be shared by {heads} heads")

    def read(name: str, count: int) -> Matrix:
        def by_head(tensor: np.ndarray) -> np.ndarray:
            rest = tensor.shape[1:]
            if adjacent_pairs and name != "v_proj":
                tensor = tensor.reshape(heads, -1, 2, *rest).swapaxes(1, 2)
            return tensor.reshape(count, heads, -1, *rest)

        return read_matrix(at / name, count * width, width, bias=True, seldom_quantized=True).map(by_head)

    qkv = Linear(at, [read(name, count) for name, count in inputs.items()], (None, "heads", None))
    return qkv, load_linear(at / output, width, width, ("hidden", "heads"), bias=True)


def load_siglip(config: ModelConfig, at: Loader, patching: Patching, merger: Merger) -> Tower:
    """Load the tower of SmolVLM or Gemma 3. The family's `merger` begins with its "post_layernorm"."""
    stem = _SiglipStem(at / "embeddings", config.integer("hidden_size"), patching)
    depth = config.integer("num_hidden_layers")
    blocks = [_siglip_block(config, at / "encoder.layers" / i) for i in range(depth)]
    return Tower(patching, stem, blocks, merger)


class _SiglipStem(nnx.Module):
    def __init__(self, at: Loader, width: int, patching: Patching) -> None:
        count = patching.tile_tokens * patching.merge**2
        self.projection = load_convolution(at / "patch_embedding", width, patching.size, patching.size)
        self.positions, self.merge = at.param("position_embedding.weight", count, width), patching.merge

    def __call__(self, patches: Patches, grid: Grid) -> tuple[Stream, BlockInputs]:
        row, column = places(len(patches), grid, self.merge)
        x = self.projection(centred(patches)) + self.positions[...][row * grid[1] + column]
        return x, BlockInputs()


def _siglip_block(config: ModelConfig, at: Loader) -> Block:
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    sizes = (width, config.integer("intermediate_size"), width)
    activation = config.choice("hidden_act", list(ACTIVATIONS), "gelu_pytorch_tanh")
    return Block(
        [siglip_norm(config, at / name) for name in ("layer_norm1", "layer_norm2")],
        *load_attention(at / "self_attn", QKV_APART, "out_proj", width, heads),
        load_mlp(at / "mlp.fc1", at / "mlp.fc2", sizes, activation, bias=True),
    )


def siglip_norm(config: ModelConfig, at: Loader) -> LayerNorm:
    return LayerNorm(at, config.integer("hidden_size"), config.number("layer_norm_eps", 1e-6))
