"""The backends that train on a CPU. Nearly all that they compute is native in both directions.

Going back, the kernels multiply in float32 whatever the model's dtype is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Float32, Int, Shaped

from tpullm.kernels.backend import XLA, Backend, Heads
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.cpu import packing
from tpullm.kernels.cpu.calls import ACTIVATION_NUMBERS
from tpullm.kernels.cpu.library import Library
from tpullm.kernels.derivatives import with_gradient
from tpullm.kernels.operands import KEPT, DeviceMatrix, Normalization, Texts
from tpullm.kernels.xla import dense, grouped
from tpullm.kernels.xla.matmul import Inputs, Product, dequantize_matrix, epilogue, reorder_inputs

Counts = Int[Array, "count"]
"""How many rows each matrix of a stack takes, in turn. The rows after those are padding, and become zeros."""


@dataclass(frozen=True, kw_only=True)
class NativeGradients(Backend):
    """Its matrices are laid out as in `engine.params`, and have gradients."""

    library: Library

    def matmul(
        self,
        x: Float[Array, "tokens in"],
        matrix: DeviceMatrix,
        expert: Int[Array, "..."] | None = None,
        norm: Normalization | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *out"] | None = None,
        num_live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens *out"]:
        if expert is not None and not self.grouped_matmuls:
            matrix, expert = grouped.picked_matrix(matrix, expert), None
        order, bias = (_of_each_row(array, expert, len(x)) for array in (matrix.order, matrix.bias))
        x = reorder_inputs(self.norm(x, norm), order, matrix.form.in_shards)
        counts = num_live_rows if expert is None else expert
        counts = None if counts is None else counts.astype(jnp.int32).reshape(-1)
        added, residual = (residual, None) if activation is None else (None, residual)
        y = self._times(x, matrix._replace(bias=None, order=None), counts, added)
        return self.epilogue(y, bias, matrix.form.gated, activation, residual)

    def _times(
        self, x: Inputs, matrix: DeviceMatrix, counts: Counts | None, residual: Product | None
    ) -> Product:
        weight = dequantize_matrix(matrix)
        residual = None if residual is None else residual.astype(jnp.float32).reshape(len(x), -1)
        y = self.product(x, weight.reshape(1, -1, weight.shape[-1]), counts, residual, transposed=True)
        return y.reshape(len(x), *weight.shape[:-1])

    def _stored_rows(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Shaped[Array, "tokens in"]:
        """A token's gradients are summed in float32, in a table whose memory is quick to come by."""

        def gathered(table: Array, ids: Array) -> Array:
            return table.at[ids].get(mode="clip").astype(jnp.float32)

        def backward(gradient: Array, table: Array, ids: Array) -> list[Array | None]:
            (zeros,) = self.library.call("zeros", {}, {"y": _floats(*table.shape)}, {})
            return [zeros.at[ids].add(gradient, mode="clip"), None]

        return with_gradient(gathered, backward, gathered, matrix.weight, ids)

    def epilogue(
        self, y: Product, bias: Array | None, gated: bool, activation: str | None, residual: Array | None
    ) -> Float[Array, "tokens *result"]:
        if not gated or activation is None or activation not in ACTIVATION_NUMBERS or y.ndim != 3:
            return epilogue(y, bias, gated, activation, residual)
        settings = {"activation": ACTIVATION_NUMBERS[activation]}

        def forward(x: Array) -> Array:
            return self.library.call("gate", {"x": x}, {"y": _floats(len(x), x.shape[2])}, settings)[0]

        def backward(gradient: Array, x: Array) -> Sequence[Array]:
            return self.library.call(
                "gate", {"x": x, "gradient": gradient}, {"y": _floats(*x.shape)}, settings
            )

        xla = partial(epilogue, bias=None, gated=True, activation=activation, residual=None)
        y = with_gradient(forward, backward, xla, epilogue(y, bias, gated, None, None).astype(jnp.float32))
        return y if residual is None else residual + y

    def split_heads(
        self,
        qkv: Float[Array, "tokens kv_heads group+2 head_dim"],
        dtype: np.dtype,
        q_norm: Normalization | None = None,
        k_norm: Normalization | None = None,
        cos_sin: Float[Array, "2 tokens pairs"] | None = None,
    ) -> tuple[Heads, Heads, Heads]:
        tokens, kv_heads, members, size = qkv.shape
        if cos_sin is None or 2 * cos_sin.shape[2] < size:  # the kernel rotates only whole heads
            return super().split_heads(qkv, dtype, q_norm, k_norm, cos_sin)
        if q_norm is not None or k_norm is not None:
            q, k = self.norm(qkv[:, :, :-2], q_norm), self.norm(qkv[:, :, -2:-1], k_norm)
            qkv = jnp.concatenate([q, k, qkv[:, :, -1:]], axis=2)
        heads = {"q": kv_heads * (members - 2), "k": kv_heads, "v": kv_heads}

        def forward(qkv: Array, cos_sin: Array) -> Sequence[Array]:
            results = {name: _floats(tokens, count, size) for name, count in heads.items()}
            return self.library.call("split_heads", {"qkv": qkv, "cos_sin": cos_sin}, results, {})

        def backward(gradients: Sequence[Array], qkv: Array, cos_sin: Array) -> list[Array | None]:
            inputs = dict(zip(heads, gradients, strict=True), cos_sin=cos_sin.at[1].multiply(-1))
            return [self.library.call("join_heads", inputs, {"qkv": _floats(*qkv.shape)}, {})[0], None]

        def xla(qkv: Array, cos_sin: Array) -> Sequence[Array]:
            return list(XLA.split_heads(qkv, qkv.dtype, cos_sin=cos_sin))

        q, k, v = with_gradient(forward, backward, xla, qkv.astype(jnp.float32), cos_sin.astype(jnp.float32))
        return q.astype(dtype), k.astype(dtype), v.astype(dtype)

    def low_rank(
        self,
        x: Float[Array, "tokens in"],
        down: Float[Array, "*experts slots rank in"],
        up: Float[Array, "*experts slots rank out"],
        slots: Int[Array, "tokens"],
        expert: Int[Array, "..."] | None = None,
    ) -> Float[Array, "tokens out"]:
        if expert is not None and not self.grouped_matmuls:
            down, up, expert = down[expert], up[expert], None
        num_slots, rank = down.shape[-3:-1]
        down, up = (factor.reshape(-1, num_slots * rank, factor.shape[-1]) for factor in (down, up))
        counts = None if expert is None else expert.astype(jnp.int32)
        low = self.product(x.astype(jnp.float32), down, counts, transposed=True)
        low = jnp.where(slots[:, None] == np.arange(num_slots * rank) // rank, low, 0)
        return self.product(checkpoint_name(low, KEPT), up, counts, transposed=False)

    def product(
        self,
        x: Float32[Array, "rows in"],
        stack: Float[Array, "count _ _"],
        counts: Counts | None,
        residual: Float32[Array, "rows out"] | None = None,
        *,
        transposed: bool,
    ) -> Float32[Array, "rows out"]:
        """Compute `residual + x @ matrix`, or `residual + x @ matrix.T`."""

        def times(
            transposed: bool, x: Array, stack: Array, counts: Counts | None, residual: Array | None
        ) -> Array:
            inputs = {"x": x, "weight": stack, "counts": counts, "residual": residual}
            results = {"y": _floats(len(x), stack.shape[1 if transposed else 2])}
            return self.library.call("product", inputs, results, {"transposed": transposed})[0]

        def backward(
            gradient: Array, x: Array, stack: Array, counts: Counts | None, _: object
        ) -> list[Array | None]:
            left, right = (gradient, x) if transposed else (x, gradient)
            inputs = {"left": left, "right": right, "counts": counts}
            (by_stack,) = self.library.call("outer_product", inputs, {"y": _floats(*stack.shape)}, {})
            return [times(not transposed, gradient, stack, counts, None), by_stack, None, gradient]

        def xla(x: Array, stack: Array, counts: Counts | None, residual: Array | None) -> Array:
            y = grouped.product(x, stack, counts, transposed=transposed)
            return y if residual is None else residual + y

        return with_gradient(partial(times, transposed), backward, xla, x, stack, counts, residual)

    def dense_attention(
        self,
        q: Heads,
        k: Heads,
        v: Float[Array, "tokens kv_heads value_dim"],
        params: AttentionParams,
        spec: AttentionSpec,
        texts: Texts,
        hooks: dense.SoftmaxHooks | None = None,
    ) -> Float[Array, "tokens heads value_dim"]:
        if hooks:  # they want the scores that the kernel never holds
            return dense.dense_attention(q, k, v, params, spec, texts, hooks)
        batch, threads = len(texts.positions), self.library.num_threads
        # Each head of each row is cut into lanes, so that the threads get equal shares.
        units = batch * spec.num_kv_heads
        lanes = 1 if units >= 4 * threads else threads // math.gcd(units, threads)
        settings = {"scale": spec.scale, "soft_cap": spec.soft_cap or 0, "lanes": lanes}

        def named(*arrays: Array) -> dict[str, Array]:
            inputs = dict(
                zip(("q", "k", "v", "sinks", "positions", "ends", "last_visible"), arrays, strict=True)
            )
            return inputs | {"first_visible": spec.first_visible(inputs["positions"])}

        def forward(*arrays: Array) -> Array:
            results = {"out": _floats(*q.shape[:2], v.shape[2])}
            return self.library.call("dense_attention", named(*arrays), results, settings)[0]

        def backward(gradient: Array, *arrays: Array) -> list[Array | None]:
            results = {
                "q_gradient": _floats(*q.shape),
                "k_gradient": _floats(lanes, *k.shape),
                "v_gradient": _floats(lanes, *v.shape),
                "sinks_gradient": _floats(lanes, batch, spec.num_heads),
            }
            inputs = named(*arrays) | {"out_gradient": gradient}
            by_q, by_k, by_v, by_sinks = self.library.call("dense_attention", inputs, results, settings)
            return [
                by_q,
                sum(by_k[1:], by_k[0]),
                sum(by_v[1:], by_v[0]),
                by_sinks.sum((0, 1)),
                None,
                None,
                None,
            ]

        def xla(q: Array, k: Array, v: Array, sinks: Array | None, *places: Array) -> Array:
            positions, ends, last_visible = places
            texts = Texts(positions, positions, ends, last_visible, None)  # attention reads no parents
            return dense.dense_attention(q, k, v, AttentionParams(sinks), spec, texts)

        floats = jax.tree.map(lambda x: x.astype(jnp.float32), (q, k, v, params.sinks))
        places = (jnp.asarray(x, jnp.int32) for x in (texts.positions, texts.ends, texts.last_visible))
        return with_gradient(forward, backward, xla, *floats, *places).astype(q.dtype)

    def token_logprobs(
        self, logits: Float[Array, "rows vocab"], rows: Int[Array, "tokens"], token_ids: Int[Array, "tokens"]
    ) -> Float[Array, "tokens"]:
        totals = {"logsumexp": _floats(len(logits))}

        def forward(logits: Array, rows: Array, token_ids: Array) -> Array:
            (total,) = self.library.call("softmax", {"logits": logits}, totals, {})
            return logits[rows, token_ids] - total[rows]

        def backward(gradient: Array, logits: Array, rows: Array, token_ids: Array) -> list[Array | None]:
            inputs = {"logits": logits, "scale": jnp.zeros(len(logits), jnp.float32).at[rows].add(-gradient)}
            _, spread = self.library.call("softmax", inputs, totals | {"y": _floats(*logits.shape)}, {})
            return [spread.at[rows, token_ids].add(gradient), None, None]

        return with_gradient(
            forward, backward, dense.token_logprobs, logits.astype(jnp.float32), rows, token_ids
        )


@dataclass(frozen=True, kw_only=True)
class FrozenGradients(NativeGradients):
    """It multiplies by the sampler's own packed matrices, so that training an adapter copies no weight."""

    sampler: Backend
    grouped_matmuls = True
    layout = packing.LAYOUT

    def _stored_rows(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Shaped[Array, "tokens in"]:
        return packing.stored_rows(self.library, matrix, ids)

    def _times(
        self, x: Inputs, matrix: DeviceMatrix, counts: Counts | None, residual: Product | None
    ) -> Product:
        """The gradient is that of the exact product, even where the sampler's kernel rounds `x`."""
        form = matrix.form

        def forward(x: Array, residual: Array | None, counts: Counts | None, *arrays: Array) -> Array:
            return self.sampler.matmul(x, DeviceMatrix(form, *arrays), counts, residual=residual)

        def backward(
            gradient: Array, x: Array, _: object, counts: Counts | None, *arrays: Array
        ) -> list[Array | None]:
            matrix = DeviceMatrix(form, *arrays)
            # The kernel applies the scales of groups, and leaves those of whole rows to its caller.
            scale = None if form.group_size else matrix.scale
            scale = _of_each_row(scale, counts if form.stacked else None, len(x))
            scaled = gradient if scale is None else gradient * scale
            inputs, settings = packing.arguments(matrix)
            inputs |= {"x": scaled.reshape(len(x), -1), "counts": counts}
            (by_x,) = self.library.call("transposed_matmul", inputs, {"y": _floats(*x.shape)}, settings)
            return [by_x, gradient, None, None, None, None]

        # Only the trainer runs this backend, and it takes no derivative that would need the XLA form.
        arrays = matrix.weight, matrix.scale, matrix.zero
        return with_gradient(forward, backward, forward, x, residual, counts, *arrays)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _of_each_row(stack: Array | None, counts: Counts | None, num_rows: int) -> Array | None:
    """Give each row its own expert's array. With no `counts` there is one, for all rows."""
    return stack if stack is None or counts is None else stack[grouped.owners(counts, num_rows)]
