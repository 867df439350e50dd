"""`Backend` with every Pallas kernel, those that no TPU compiler has seen too."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from tpullm.errors import ConfigError
from tpullm.kernels.backend import XLA, Backend, finished
from tpullm.kernels.operands import FOUR_BITS, DeviceMatrix, Normalization
from tpullm.kernels.pallas import columns, low_rank, matmul
from tpullm.kernels.pallas.backend import PallasAttention
from tpullm.kernels.pallas.matmul import Parts, Target, Weights
from tpullm.kernels.pallas.recurrent import PallasRecurrence
from tpullm.kernels.xla import grouped
from tpullm.kernels.xla import matmul as products

_SUBLANES = 8


@dataclass(frozen=True, kw_only=True)
class PallasBackend(Backend):
    """A matrix that is neither quantized nor an expert's stays XLA's, which reads it once as it is."""

    target: Target

    @classmethod
    def of(cls, device_kind: str | None, interpret: bool | pltpu.InterpretParams = False) -> "PallasBackend":
        """Without a kind of TPU, they are interpreted."""
        interpret = interpret or device_kind is None
        return cls(
            "pallas (attention, delta rule, quantized matmuls, experts, adapters) and xla",
            PallasAttention(interpret, device_kind),
            PallasRecurrence(interpret=interpret),
            target=Target(device_kind, interpret),
        )

    @property
    def differentiable(self) -> Backend:
        return XLA

    def pack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        form = matrix.form
        if form.encoding in columns.IN_COLUMNS and matrix.scale is not None and not self.target.interpret:
            size = form.in_size * form.in_shards // matrix.scale.shape[-1]
            if size % (least := _SUBLANES * (2 if form.encoding in FOUR_BITS else 1)):
                raise ConfigError(
                    f"the Pallas matmul takes groups of a multiple of {least} inputs, and a device's "
                    f"share of this model has groups of {size}; leave kernels='pallas' out"
                )
        return columns.pack(matrix)

    def unpack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return columns.unpack(matrix)

    def matmul(
        self,
        x: Float[Array, "tokens in"],
        matrix: DeviceMatrix,
        expert: Int[Array, "..."] | None = None,
        norm: Normalization | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *out"] | None = None,
    ) -> Float[Array, "tokens *out"]:
        """`expert` has the number of rows of each."""
        form, order, bias = matrix.form, matrix.order, matrix.bias
        if form.encoding == "float" and expert is None:
            return super().matmul(x, matrix, None, norm, activation, residual)

        def own(array: Array) -> Array:
            return (
                array
                if expert is None
                else jnp.take(array, grouped.owners(expert, len(x)), axis=0, mode="clip")
            )

        x = products.reordered(self.norm(x, norm), None if order is None else own(order), form.in_shards)
        if form.encoding == "int8":
            rows, step = products.int8_rows(x, form.in_shards, form.outliers)
            y = self._product(rows.reshape(-1, *x.shape), matrix._replace(bias=None), expert) * step
        elif form.encoding == "float":
            y = self._product(x.astype(form.dtype)[None], matrix._replace(bias=None), expert)
        else:
            x = x.astype(form.dtype)
            parts = x.reshape(len(x), -1, 2).transpose(2, 0, 1) if form.encoding in FOUR_BITS else x[None]
            y, bias = self._product(parts, matrix, expert), None
        y = y.reshape(len(x), *form.out_shape)
        return finished(y if bias is None else y + own(bias), form.gated, activation, residual)

    def run_experts(
        self, experts: Callable, rows: Float[Array, "rows hidden"], counts: Int[Array, "experts"], tile: int
    ) -> Float[Array, "rows hidden"]:
        return experts(rows, counts)

    def low_rank(
        self,
        x: Float[Array, "tokens in"],
        down: Float[Array, "*experts slots rank in"],
        up: Float[Array, "*experts slots rank out"],
        slots: Int[Array, "tokens"],
        expert: Int[Array, "..."] | None = None,
    ) -> Float[Array, "tokens out"]:
        adapted = slots[:, None] >= 0
        if expert is not None:  # each pair of an expert and a slot counts as a slot
            slots = jnp.where(slots < 0, -1, grouped.owners(expert, len(x)) * down.shape[1] + slots)
            down, up = (factor.reshape(-1, *factor.shape[2:]) for factor in (down, up))
        padding = ((0, -len(x) % low_rank.row_tile(len(x))), (0, 0))
        rows = jnp.pad(x.astype(jnp.float32), padding)
        slots = jnp.pad(slots[:, None].astype(jnp.int32), padding, constant_values=-1)
        return jnp.where(
            adapted, low_rank.adapter_product(rows, down, up, slots, target=self.target)[: len(x)], 0
        )

    def _product(
        self, x: Parts, matrix: DeviceMatrix, counts: Int[Array, "experts"] | None
    ) -> Float[Array, "tokens out"]:
        form, weight, scale, zero, bias, _ = matrix
        count, rows, outputs = 1 if counts is None else len(counts), x.shape[1], math.prod(form.out_shape)
        if bias is not None:
            bias = bias.reshape(count, 1, outputs)
        if form.encoding in columns.IN_COLUMNS:
            bias = None if bias is None else jnp.pad(bias, ((0, 0), (0, 0), (0, weight.shape[2] - outputs)))
        else:
            weight = weight.reshape(count, outputs, -1)
            scale = None if scale is None else scale.reshape(count, 1, outputs)
        height = matmul.row_tile(rows, matmul.bytes_in_row(x), experts=counts is not None)
        operands = jnp.pad(x, ((0, 0), (0, -rows % height), (0, 0))), Weights(weight, scale, zero, bias)
        if counts is None:
            y = matmul.dense_product(*operands, encoding=form.encoding, target=self.target)
        else:
            y = matmul.expert_product(
                *operands, counts.astype(jnp.int32), encoding=form.encoding, target=self.target
            )
        return y[:rows, :outputs]
