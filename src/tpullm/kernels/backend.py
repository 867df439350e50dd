"""The operations that layers and the selector leave to their platform, each in its XLA form."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tpullm.kernels.contract import AttentionBackend
from tpullm.kernels.operands import ACTIVATIONS, DeviceMatrix, Normalization
from tpullm.kernels.recurrent import Recurrence
from tpullm.kernels.xla import grouped, sampling_ops
from tpullm.kernels.xla import matmul as products
from tpullm.kernels.xla.attention import XlaAttention
from tpullm.kernels.xla.sampling_ops import Logits

Heads = Float[Array, "tokens _ head_dim"]


@dataclass(frozen=True)
class Backend:
    """Chosen once for an engine, and held by its layers. A subclass is tested against these forms."""

    name: str = "xla"
    attention: AttentionBackend = field(default_factory=XlaAttention)
    """Unless the engine is given another."""
    recurrence: Recurrence = field(default_factory=Recurrence)
    int8_tokens: bool = True
    """Whether an int8 matrix is multiplied by int8 activations, with a scale for each token."""

    @property
    def differentiable(self) -> "Backend":
        """The XLA forms that come closest to these, whose matrices are laid out as in `engine.params`."""
        return self

    def pack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        """From the layout of `engine.params` to that of these kernels. Not under `jit`."""
        return matrix

    def unpack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return matrix

    def matmul(
        self,
        x: Float[Array, "tokens in"],
        matrix: DeviceMatrix,
        expert: Int[Array, "..."] | None = None,
        norm: Normalization | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *out"] | None = None,
    ) -> Float[Array, "tokens *out"]:
        """`finished(norm(x) @ matrix.T + bias)`, in float32. `expert` comes from `run_experts`."""
        if expert is not None:
            arrays = (None if array is None else grouped.picked(array, expert) for array in matrix[1:])
            matrix = DeviceMatrix(matrix.form, *arrays)  # type: ignore[arg-type]
        if matrix.form.encoding == "int8" and not self.int8_tokens:
            matrix = matrix._replace(form=replace(matrix.form, encoding="channel"))
        x = products.reordered(self.norm(x, norm), matrix.order, matrix.form.in_shards)
        y = products.product(x, matrix)
        return finished(
            y if matrix.bias is None else y + matrix.bias, matrix.form.gated, activation, residual
        )

    def run_experts(
        self, experts: Callable, rows: Float[Array, "rows hidden"], counts: Int[Array, "experts"], tile: int
    ) -> Float[Array, "rows hidden"]:
        """`experts(rows, expert)`, a pytree, on rows sorted by expert. Those left over become anything."""
        return grouped.run_experts(experts, rows, counts, tile)

    def lookup(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        """Rows of a matrix that has no groups."""
        rows = self.stored_rows(matrix, ids).astype(jnp.float32)
        return rows if matrix.scale is None else rows * matrix.scale.at[ids].get(mode="clip")[:, None]

    def stored_rows(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Array:
        return matrix.weight.at[ids].get(mode="clip")

    def low_rank(
        self,
        x: Float[Array, "tokens in"],
        down: Float[Array, "*experts slots rank in"],
        up: Float[Array, "*experts slots rank out"],
        slots: Int[Array, "tokens"],
        expert: Int[Array, "..."] | None = None,
    ) -> Float[Array, "tokens out"]:
        """Each token's `x @ down.T @ up` in its slot, and 0 in slot -1. `expert` is as in `matmul`."""
        if expert is not None:
            down, up = down[expert], up[expert]
        # Every slot's product is taken: slots are few and thin, and gathering each token's would cost more.
        low = products.dot(x.astype(jnp.float32), down)
        # A select and not a product: another slot's result may have overflowed.
        own = jnp.where((slots[:, None] == jnp.arange(len(down)))[..., None], low, 0).reshape(len(x), -1)
        return jnp.dot(own, up.reshape(own.shape[1], -1), precision=jax.lax.Precision.HIGHEST)

    def norm(self, x: Float[Array, "*batch size"], norm: Normalization | None) -> Float[Array, "*batch size"]:
        x = x.astype(jnp.float32)
        if norm is None:
            return x
        if norm.centred:
            x -= x.mean(axis=-1, keepdims=True)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + norm.eps)
        if norm.gain is not None:
            x *= norm.gain.astype(jnp.float32) + norm.offset
        return x if norm.bias is None else x + norm.bias

    def logsumexp(self, x: Float[Array, "rows few"]) -> Float[Array, "rows 1"]:
        return jax.nn.logsumexp(x, axis=1, keepdims=True)

    def split_heads(
        self,
        qkv: Float[Array, "tokens kv_heads group+2 head_dim"],
        dtype: np.dtype,
        q_norm: Normalization | None = None,
        k_norm: Normalization | None = None,
        cos_sin: Float[Array, "2 tokens pairs"] | None = None,
    ) -> tuple[Heads, Heads, Heads]:
        """Queries and keys, normalized and then rotated, and values."""
        q = self.norm(qkv[:, :, :-2].reshape(len(qkv), -1, qkv.shape[3]), q_norm)
        k = self.norm(qkv[:, :, -2], k_norm)
        if cos_sin is not None:
            q, k = rotated(q, cos_sin), rotated(k, cos_sin)
        return q.astype(dtype), k.astype(dtype), qkv[:, :, -1].astype(dtype)

    def best(self, logits: Logits, num_tokens: int) -> tuple[Int[Array, "draws"], Bool[Array, "draws"]]:
        """The likeliest of the first `num_tokens`, and whether all the logits are finite."""
        return sampling_ops.best(logits[:, :num_tokens]), jnp.isfinite(logits.sum(axis=1))

    def sample(self, logits: Logits, num_tokens: int, *settings: Array) -> Int[Array, "draws"]:
        return sampling_ops.sample(logits[:, :num_tokens], *settings)

    def truncated(
        self, logits: Logits, num_tokens: int, chosen: Int[Array, "draws"], *settings: Array
    ) -> Float[Array, "draws num_tokens"]:
        return sampling_ops.truncated(logits[:, :num_tokens], chosen, *settings)

    def score(
        self, logits: Logits, num_tokens: int, token_ids: Int[Array, "draws"], num_top: int
    ) -> tuple[Array, Array, Array]:
        return sampling_ops.score(logits, token_ids, num_top, num_tokens)


XLA = Backend()


def finished(
    y: Float[Array, "tokens *out"], gated: bool, activation: str | None, residual: Array | None
) -> Float[Array, "tokens *result"]:
    """A product through its activation, which for a gated matrix gates its values, and with the residual."""
    if activation is not None:
        y = ACTIVATIONS[activation](y[:, 0]) * y[:, 1] if gated else ACTIVATIONS[activation](y)
    return y if residual is None else residual + y


def rotated(x: Heads, cos_sin: Float[Array, "2 tokens pairs"]) -> Heads:
    """Dimension i of a head is paired with dimension i + head_dim / 2."""
    cos, sin = cos_sin[:, :, None, None]
    halves = x.reshape(*x.shape[:2], 2, -1)
    return (halves * cos + halves[:, :, ::-1] * sin * np.array([[-1], [1]], np.float32)).reshape(x.shape)
