"""The backend with every Pallas kernel."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from tpullm.errors import ConfigError
from tpullm.kernels.backend import TPU_TUNING, XLA, Backend, Tuning
from tpullm.kernels.operands import DeviceMatrix, Normalization
from tpullm.kernels.pallas import matmul, recurrent
from tpullm.kernels.pallas.attention import PallasAttention
from tpullm.kernels.pallas.layout import LANES
from tpullm.kernels.pallas.matmul import Parts, Target, Weights, as_rows, pack_columns, unpack_columns
from tpullm.kernels.states import DeltaSpec, Mixed, RecurrentSpec, RecurrentState, SsmState, StateTable
from tpullm.kernels.xla import grouped
from tpullm.kernels.xla.matmul import Inputs, Product, epilogue, quantize_activations, reorder_inputs
from tpullm.kernels.xla.recurrent import Rule
from tpullm.kernels.xla.recurrent_forms import DeltaRule

_SUBLANES = 8


@dataclass(frozen=True, kw_only=True)
class FrozenColumns(Backend):
    """The XLA forms on the sampler's packed matrices, so that training an adapter copies no weight."""

    layout = "columns"
    pack, unpack = staticmethod(pack_columns), staticmethod(unpack_columns)

    def _product(self, x: Inputs, matrix: DeviceMatrix) -> Product:
        return super()._product(x, as_rows(matrix))


@dataclass(frozen=True, kw_only=True)
class PallasBackend(Backend):
    """A matrix that is neither quantized nor an expert's stays XLA's, which reads it once as it is."""

    target: Target
    kernels: frozenset[str] = frozenset({"attention", "matmul", "low_rank", "delta_net"})
    grouped_matmuls = True
    layout = FrozenColumns.layout

    @classmethod
    def of(
        cls,
        device_kind: str | None,
        interpret: bool | pltpu.InterpretParams = False,
        tuning: Tuning = TPU_TUNING,
    ) -> "PallasBackend":
        """Without a kind of TPU, the kernels are interpreted."""
        interpret = interpret or device_kind is None
        return cls(
            name="pallas (attention, delta rule, quantized matmuls, experts, adapters) and xla",
            attention=PallasAttention(interpret, device_kind),
            tuning=tuning,
            target=Target(device_kind, interpret),
        )

    @property
    def is_emulated(self) -> bool:
        return bool(self.target.interpret)

    @property
    def unpacked(self) -> Backend:
        return XLA

    def differentiable(self, *, frozen: bool) -> Backend:
        return FrozenColumns() if frozen else XLA

    def pack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        size, least = matrix.form.group_size, _SUBLANES * (2 if matrix.form.bits == 4 else 1)
        if size and size % least and not self.target.interpret:
            raise ConfigError(
                f"the Pallas matmul takes groups of a multiple of {least} inputs, and a device's "
                f"share of this model has groups of {size}"
            )
        return pack_columns(matrix)

    unpack = staticmethod(unpack_columns)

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
        form, order, bias = matrix.form, matrix.order, matrix.bias
        if form.bits is None and expert is None:
            return super().matmul(x, matrix, None, norm, activation, residual)

        def by_row(array: Array | None) -> Array | None:
            if array is None or expert is None:
                return array
            return jnp.take(array, grouped.owners(expert, len(x)), axis=0, mode="clip")

        x = reorder_inputs(self.norm(x, norm), by_row(order), form.in_shards)
        if form.bits == 8 and form.int8_activations:
            rows, step = quantize_activations(x, form.in_shards, form.outliers)
            y = self._multiply(rows.reshape(-1, *x.shape), matrix._replace(bias=None), expert) * step
        elif form.bits is None:
            y = self._multiply(x.astype(form.dtype)[None], matrix._replace(bias=None), expert)
        else:
            x = x.astype(form.dtype)
            parts = x.reshape(len(x), -1, 2).transpose(2, 0, 1) if form.bits == 4 else x[None]
            y, bias = self._multiply(parts, matrix, expert), None
        return epilogue(y.reshape(len(x), *form.out_shape), by_row(bias), form.gated, activation, residual)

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
        padding = ((0, -len(x) % matmul.adapter_row_tile(len(x))), (0, 0))
        rows = jnp.pad(x.astype(jnp.float32), padding)
        slots = jnp.pad(slots[:, None].astype(jnp.int32), padding, constant_values=-1)
        y = matmul.adapter_product(rows, down, up, slots, target=self.target)
        return jnp.where(adapted, y[: len(x)], 0)

    def empty_state(self, spec: RecurrentSpec, slots: int) -> RecurrentState:
        if type(spec) is DeltaSpec:
            sizes = {spec.key_dim, spec.value_dim}
            if max(sizes) > LANES or (sizes != {LANES} and not self.target.interpret):
                raise ConfigError(
                    f"the Pallas delta rule takes heads of {LANES}, and this model's keys and values have "
                    f"{spec.key_dim} and {spec.value_dim}"
                )
        return super().empty_state(spec, slots)

    def _ragged_scan(self, ssm_state: SsmState, rule: Rule, table: StateTable) -> tuple[Mixed, SsmState]:
        if type(rule) is not DeltaRule:
            return super()._ragged_scan(ssm_state, rule, table)
        return recurrent.ragged_delta_rule(ssm_state, rule, table, self.target.interpret)

    def _multiply(
        self, x: Parts, matrix: DeviceMatrix, counts: Int[Array, "experts"] | None
    ) -> Float[Array, "tokens out"]:
        form, weight, scale, zero, bias, _ = matrix
        count, rows, outputs = 1 if counts is None else len(counts), x.shape[1], math.prod(form.out_shape)
        if bias is not None:
            bias = bias.reshape(count, 1, outputs)
        if form.group_size:
            bias = None if bias is None else jnp.pad(bias, ((0, 0), (0, 0), (0, weight.shape[2] - outputs)))
        else:
            weight = weight.reshape(count, outputs, -1)
            scale = None if scale is None else scale.reshape(count, 1, outputs)
        height = matmul.row_tile(rows, matmul.bytes_in_row(x), experts=counts is not None)
        x = jnp.pad(x, ((0, 0), (0, -rows % height), (0, 0)))
        weights = Weights(weight, scale, zero, bias)
        if counts is None:
            y = matmul.dense_product(x, weights, form=form, target=self.target)
        else:
            y = matmul.expert_product(x, weights, counts.astype(jnp.int32), form=form, target=self.target)
        return y[:rows, :outputs]
