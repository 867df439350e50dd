"""The backend that calls the compiled library."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from tpullm.batch.sampling import SamplingSettings, Scores
from tpullm.kernels.backend import Backend, Heads
from tpullm.kernels.contract import AttentionBackend, AttentionSpec, Paging
from tpullm.kernels.cpu import packing
from tpullm.kernels.cpu.attention import NativeAttention
from tpullm.kernels.cpu.backend import CPU_TUNING, INVARIANT_AT_ONE_SHAPE, CpuBackend
from tpullm.kernels.cpu.library import Library
from tpullm.kernels.operands import (
    DeltaOutputs,
    DeltaParams,
    DeltaSpec,
    DeviceMatrix,
    Normalization,
    Projected,
    Rates,
    RecurrentState,
    StateTable,
)
from tpullm.kernels.xla.matmul import epilogue, reorder_inputs
from tpullm.kernels.xla.sampling_ops import Logits, TokenIds

_TUNING = replace(
    CPU_TUNING,
    token_sizes=(1, 8, 32, 128, 256, 512),  # padding costs these kernels no arithmetic, so a few sizes do
    logits_sizes=(1, 8, 32),
    max_one_program_tokens=sys.maxsize,
)
_INVARIANT = INVARIANT_AT_ONE_SHAPE | {
    "quantized_matmul",
    "fp8_attention",
    "run_experts",
    "low_rank",
    "logsumexp",
    "delta_net",
}
_ACTIVATIONS = {None: 0, "silu": 1, "relu": 2, "gelu": 3, "gelu_new": 4, "gelu_pytorch_tanh": 4}
"""Their numbers in csrc/jobs.h."""


@dataclass(frozen=True, kw_only=True)
class NativeBackend(CpuBackend):
    """A row's result is the same to the bit whatever the other rows are, and however many."""

    library: Library
    samples_on_shards = False
    lazy_states = True

    @classmethod
    def of(cls, library: Library) -> "NativeBackend":
        threads = f"{library.num_threads} thread{'s' * (library.num_threads > 1)}"
        name, attention = f"native ({library.level}, {threads})", NativeAttention(library)
        return cls(
            name=name, attention=attention, tuning=_TUNING, batch_invariant=_INVARIANT, library=library
        )

    @property
    def differentiable(self) -> Backend:
        return Backend(rounds_activations=False)  # these kernels round them far more finely, if at all

    @property
    def deterministic(self) -> Backend:
        return (
            replace(self, pins_rounding=True)
            if "attention" in self.batch_invariant
            else super().deterministic
        )

    def with_attention(self, attention: AttentionBackend) -> Self:
        """Another attention pays for padding, so it gets more sizes."""
        return replace(super().with_attention(attention), tuning=CPU_TUNING)

    def pack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return packing.pack(matrix)

    def unpack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return packing.unpack(matrix)

    def matmul(
        self,
        x: Float[Array, "tokens in"],
        matrix: DeviceMatrix,
        expert: Int[Array, "..."] | None = None,
        norm: Normalization | None = None,
        activation: str | None = None,
        residual: Float[Array, "tokens *out"] | None = None,
        live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens *out"]:
        """`expert` has the number of rows of each expert. Rows that are not multiplied become zeros."""
        form, weight, scale, zero, bias, order = matrix
        if activation not in _ACTIVATIONS:  # one that a user's family added
            y = self.matmul(x, matrix, expert, norm, live_rows=live_rows)
            return epilogue(y, None, form.gated, activation, residual)
        if x.shape[1:] != (form.in_size,):  # padding would hide a small difference from the kernel
            raise TypeError(f"a matrix of {form.in_size} inputs cannot multiply an array of shape {x.shape}")
        if order is not None:
            if expert is not None:
                order = jnp.repeat(order, expert, axis=0, total_repeat_length=len(x))
            x, norm = reorder_inputs(self.norm(x, norm), order, form.in_shards), None
        counts = live_rows if expert is None else expert
        inputs, settings = _norm_arguments("x", norm)
        inputs |= {"x": _floats(x), "weight": weight, "bias": _flat(bias, len(weight))}
        if counts is not None:
            inputs["counts"] = counts.astype(jnp.int32).reshape(-1)
        if form.group_size:
            inputs |= {"group_scale": scale, "group_zero": zero}
        else:
            inputs["scale"] = _flat(scale, len(weight))
        if residual is not None:
            inputs["residual"] = residual.astype(jnp.float32).reshape(len(x), -1)
        parts, narrow = 1 + form.gated, form.dtype == jnp.bfloat16
        settings |= {
            "format": packing.format_number(form),
            "parts": parts,
            "outputs": math.prod(form.out_shape) // parts,
            "activation": _ACTIVATIONS[activation],
            "narrow": narrow,
            "integers": narrow and form.int8_activations,
        }
        shape = form.out_shape[1:] if form.gated and activation else form.out_shape
        (y,) = self.library.call("matmul", inputs, {"y": _array(len(x), math.prod(shape))}, settings)
        return y.reshape(len(x), *shape)

    def run_experts(
        self, experts: Callable, rows: Float[Array, "rows hidden"], counts: Int[Array, "experts"], tile: int
    ) -> Float[Array, "rows hidden"]:
        return experts(rows, counts)

    def _stored_rows(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Shaped[Array, "tokens in"]:
        return packing.stored_rows(matrix, ids)

    def low_rank(
        self,
        x: Float[Array, "tokens in"],
        down: Float[Array, "*experts slots rank in"],
        up: Float[Array, "*experts slots rank out"],
        slots: Int[Array, "tokens"],
        expert: Int[Array, "..."] | None = None,
    ) -> Float[Array, "tokens out"]:
        if expert is not None:  # each expert's slots follow those of the one before
            owners = jnp.repeat(jnp.arange(len(down)), expert, total_repeat_length=len(x))
            slots = jnp.where(slots < 0, slots, owners * down.shape[1] + slots)
            down, up = down.reshape(-1, *down.shape[2:]), up.reshape(-1, *up.shape[2:])
        inputs = {"x": x.astype(jnp.float32), "down": down, "up": up, "slots": slots}
        return self.library.call("low_rank", inputs, {"y": _array(len(x), up.shape[2])}, {})[0]

    def norm(self, x: Float[Array, "*batch size"], norm: Normalization | None) -> Float[Array, "*batch size"]:
        if norm is None:
            return x.astype(jnp.float32)
        rows = _floats(x).reshape(-1, x.shape[-1])
        gains, settings = _norm_arguments("x", norm)
        (y,) = self.library.call("norm", {"x": rows, **gains}, {"y": _array(*rows.shape)}, settings)
        return y.reshape(x.shape)

    def logsumexp(self, x: Float[Array, "rows few"]) -> Float[Array, "rows 1"]:
        """Scoring any one token gives its logit less this."""
        return x[:, :1] - self.score(x, x.shape[1], jnp.zeros(len(x), jnp.int32), 0)[1]

    def split_heads(
        self,
        qkv: Float[Array, "tokens kv_heads group+2 head_dim"],
        dtype: np.dtype,
        q_norm: Normalization | None = None,
        k_norm: Normalization | None = None,
        cos_sin: Float[Array, "2 tokens pairs"] | None = None,
    ) -> tuple[Heads, Heads, Heads]:
        tokens, kv_heads, members, size = qkv.shape
        q_gains, q_settings = _norm_arguments("q", q_norm)
        k_gains, k_settings = _norm_arguments("k", k_norm)
        heads = {"q": kv_heads * (members - 2), "k": kv_heads, "v": kv_heads}
        q, k, v = self.library.call(
            "split_heads",
            {"qkv": qkv, "cos_sin": cos_sin, **q_gains, **k_gains},
            {name: _array(tokens, count, size, dtype=dtype) for name, count in heads.items()},
            q_settings | k_settings,
        )
        return q, k, v

    def empty_pages(self, spec: AttentionSpec, paging: Paging) -> Shaped[Array, "..."]:
        if self.attention != NativeAttention(self.library):  # another may count on zeros
            return super().empty_pages(spec, paging)
        return self._reserve(self.attention.cache_type(spec, paging))

    def empty_state(self, spec: DeltaSpec, slots: int) -> RecurrentState:
        return jax.tree.map(self._reserve, spec.state_types(slots))

    def _reserve(self, array_type: jax.ShapeDtypeStruct) -> Array:
        """Allocate an array without writing to it, so that it takes no memory until it is used."""
        return self.library.call("reserve", {}, {"cache": array_type}, {})[0]

    def delta_net(
        self,
        state: RecurrentState,
        projected: Projected,
        rates: Rates,
        table: StateTable,
        params: DeltaParams,
        spec: DeltaSpec,
    ) -> tuple[DeltaOutputs, RecurrentState]:
        inputs = {"projected": projected, "rates": rates, "table": table, **params._asdict()}
        results = {
            "out": _array(len(projected), spec.key_heads, spec.group, spec.value_dim),
            "new_conv_state": _array(*state.conv_state.shape),
            "new_ssm_state": _array(*state.ssm_state.shape),
        }
        out, *new = self.library.call("delta_net", state._asdict() | inputs, results, {"eps": spec.eps})
        return out, RecurrentState(*new)

    def best(
        self, logits: Logits, num_tokens: int
    ) -> tuple[Int[Array, "logits_rows"], Bool[Array, "logits_rows"]]:
        by_row = _array(len(logits), dtype=np.int32)
        tokens, finite = self._call_on_logits(
            logits, num_tokens, "best", {}, {"tokens": by_row, "finite": by_row}
        )
        return tokens, finite != 0

    def sample(self, logits: Logits, num_tokens: int, settings: SamplingSettings[Array]) -> TokenIds:
        results = {"tokens": _array(len(logits), dtype=np.int32)}
        return self._call_on_logits(logits, num_tokens, "sample", settings._asdict(), results)[0]

    def truncated(
        self, logits: Logits, num_tokens: int, chosen: TokenIds, settings: SamplingSettings[Array]
    ) -> Float[Array, "logits_rows num_tokens"]:
        inputs = {name: getattr(settings, name) for name in ("temperature", "top_p", "min_p", "top_k")}
        results = {"result": _array(len(logits), num_tokens)}
        return self._call_on_logits(logits, num_tokens, "truncate", inputs | {"chosen": chosen}, results)[0]

    def score(self, logits: Logits, num_tokens: int, token_ids: TokenIds, num_top: int) -> Scores[Array]:
        results = {
            "ids": _array(len(logits), 1 + num_top, dtype=np.int32),
            "logprobs": _array(len(logits), 1 + num_top),
            "ranks": _array(len(logits), dtype=np.int32),
        }
        inputs = {"tokens": token_ids}
        return Scores(*self._call_on_logits(logits, num_tokens, "score", inputs, results, num_top=num_top))

    def _call_on_logits(
        self, logits: Logits, num_tokens: int, kernel: str, inputs: dict, results: dict, **settings: int
    ) -> list[Array]:
        inputs = {"logits": logits.astype(jnp.float32), **inputs}
        return list(self.library.call(kernel, inputs, results, {"num_tokens": num_tokens, **settings}))


def _array(*shape: int, dtype: np.dtype | type = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _floats(x: Array) -> Array:
    return x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)


def _flat(by_output: Array | None, num_matrices: int) -> Array | None:
    return None if by_output is None else by_output.reshape(num_matrices, -1)


def _norm_arguments(prefix: str, norm: Normalization | None) -> tuple[dict, dict[str, float]]:
    """Name a norm's arrays and its settings as the library looks for them."""
    if norm is None:
        return {}, {}
    arrays = {f"{prefix}_gain": norm.gain, f"{prefix}_bias": norm.bias}
    settings = {f"{prefix}_eps": norm.eps, f"{prefix}_offset": norm.offset, f"{prefix}_centred": norm.centred}
    return arrays, settings
