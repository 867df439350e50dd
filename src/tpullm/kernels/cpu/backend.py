"""The backends for a CPU: the XLA forms tuned for it, and the one that calls the compiled library."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from tpullm.batch.executor import TOKEN_COST_ON_CPU
from tpullm.batch.inputs import Ragged, padded
from tpullm.batch.sampling import SamplingSettings, Scores
from tpullm.kernels import contract
from tpullm.kernels.backend import Backend, Heads, Tuning, rotated
from tpullm.kernels.contract import (
    AttentionBackend,
    AttentionParams,
    AttentionSpec,
    ByEntry,
    EntryIndex,
    HostArrays,
    Paging,
)
from tpullm.kernels.cpu import packing
from tpullm.kernels.cpu.calls import ACTIVATION_NUMBERS
from tpullm.kernels.cpu.fusion import fused
from tpullm.kernels.cpu.gradients import FrozenGradients, NativeGradients
from tpullm.kernels.cpu.library import Library
from tpullm.kernels.operands import DeviceMatrix, Normalization
from tpullm.kernels.states import (
    Mixed,
    Projected,
    Rates,
    RecurrentParams,
    RecurrentSpec,
    RecurrentState,
    StateTable,
)
from tpullm.kernels.xla.attention import TokenwiseAttention, XlaAttention
from tpullm.kernels.xla.dense import Patches
from tpullm.kernels.xla.matmul import epilogue, reorder_inputs
from tpullm.kernels.xla.sampling_ops import Logits, TokenIds

Cache = Shaped[Array, "kv_heads blocks parts block_size*head_dim"]

CPU_COMPILER_OPTIONS: dict[str, object] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
CPU_TUNING = Tuning(
    max_num_seqs=32,
    max_num_batched_tokens=512,
    token_sizes=(2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512),  # XLA multiplies one row far more slowly
    logits_sizes=(2, 4, 8, 16, 32),
    max_one_program_tokens=2,
    compiler_options=CPU_COMPILER_OPTIONS,
    token_cost=TOKEN_COST_ON_CPU,
)
_ONE_SHAPE = replace(
    CPU_TUNING, token_sizes=(32,), logits_sizes=(32,), max_one_program_tokens=0, fixed_shapes=True
)
_NATIVE_TUNING = replace(
    CPU_TUNING,
    token_sizes=(1, 8, 32, 128, 256, 512),  # padding costs these kernels no arithmetic, so a few sizes do
    logits_sizes=(1, 8, 32),
    max_one_program_tokens=sys.maxsize,
    bfloat16_share=0.76,
)
_PATCHES_IN_A_BLOCK = 16
_RECURRENT = frozenset({"delta_net", "kda", "mamba", "short_conv"})
_INVARIANT = frozenset({"matmul", "lookup", "norm", "split_heads", "attention", "sample"})
_ALSO_INVARIANT = {"quantized_matmul", "fp8_attention", "run_experts", "low_rank", "logsumexp", *_RECURRENT}
"""XLA has the first set at one shape, and the library has both at any shape."""


@dataclass(frozen=True)
class NativeAttention:
    """The kernel finds shared prefixes itself, so the host only hands it the block tables."""

    library: Library

    head_axis = 0
    extensions = contract.EXTENSIONS

    def cache_type(self, spec: AttentionSpec, paging: Paging) -> jax.ShapeDtypeStruct:
        slots, size = (count + count % 2 for count in (paging.block_size, spec.head_dim))
        shape = (spec.num_kv_heads, paging.num_blocks, spec.stored_parts, slots * size)
        return jax.ShapeDtypeStruct(shape, jnp.dtype(f"uint{8 * paging.dtype.itemsize}"))

    def entry_index(self, heads: ByEntry, slots: ByEntry, spec: AttentionSpec, paging: Paging) -> EntryIndex:
        """Narrow keys are paired along their dimensions, and values along their slots: see csrc/jobs.h."""
        pair, dims = 2 if paging.dtype.itemsize < 4 else 1, jnp.arange(spec.head_dim)
        blocks, offsets = jnp.divmod(slots[..., None, None], paging.block_size)
        in_keys = (dims // pair * paging.block_size + offsets) * pair + dims % pair
        in_values = (offsets // pair * spec.head_dim + dims) * pair + offsets % pair
        parts = jnp.arange(spec.stored_parts)[:, None]
        return heads[..., None, None], blocks, parts, jnp.where(parts == 0, in_keys, in_values)

    def prepare(self, ragged: Ragged, num_tokens: int, spec: AttentionSpec, paging: Paging) -> HostArrays:
        table = np.zeros((min(paging.max_rows, num_tokens), 2 + paging.max_blocks_per_row), np.int32)
        rows, width = ragged.block_tables.shape
        table[:rows, 0] = ragged.query_starts[1:] - ragged.query_starts[:-1]
        table[:rows, 1] = ragged.seq_lens
        table[:rows, 2 : 2 + width] = ragged.block_tables
        return table, padded(ragged.first_visible(spec), num_tokens), padded(ragged.last_visible, num_tokens)

    def attend(
        self,
        cache: Cache,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads value_dim"],
        metadata: tuple[Int[Array, "..."], ...],
        params: AttentionParams,
        spec: AttentionSpec,
        paging: Paging,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Cache]:
        learned = jax.tree.map(lambda array: array.astype(jnp.float32), params)
        places = dict(zip(("table", "first_visible", "last_visible"), metadata, strict=True))
        inputs = {"cache": cache, "q": q, "k": k, "v": None if spec.latent else v, **places, **vars(learned)}
        out_type = _array(*q.shape[:2], spec.value_dim, dtype=q.dtype)
        results = {"out": out_type, "new_cache": _array(*cache.shape, dtype=cache.dtype)}
        settings = {"block_size": paging.block_size, "latent": spec.latent or 0}
        scoring = {"scale": spec.scale, "soft_cap": spec.soft_cap or 0}
        out, cache = self.library.call("attention", inputs, results, settings | scoring)
        return out, cache


@dataclass(frozen=True, kw_only=True)
class CpuBackend(Backend):
    """This is what runs where the native kernels were not compiled."""

    tuning: Tuning = field(default=CPU_TUNING, compare=False)

    @property
    def deterministic(self) -> Backend:
        """XLA's sums depend on the shapes, so every token goes through the same programs, at one shape."""
        if self.attention != XlaAttention():
            return self
        return replace(self, attention=TokenwiseAttention(), tuning=_ONE_SHAPE, batch_invariant=_INVARIANT)

    def empty_pages(self, spec: AttentionSpec, paging: Paging) -> Shaped[Array, "..."]:
        if not isinstance(self.attention, NativeAttention):  # another may count on zeros
            return super().empty_pages(spec, paging)
        return _reserve(self.attention.library, self.attention.cache_type(spec, paging))


@dataclass(frozen=True, kw_only=True)
class NativeBackend(CpuBackend):
    """A row's result is the same to the bit whatever the other rows are, and however many."""

    library: Library
    tuning: Tuning = field(default=_NATIVE_TUNING, compare=False)
    kernels: frozenset[str] = _RECURRENT | {"attention", "matmul", "split_heads", "low_rank", "sample"}
    batch_invariant: frozenset[str] = _INVARIANT | _ALSO_INVARIANT
    samples_on_shards = False
    lazy_states = True
    grouped_matmuls = True
    reads_by_address = True
    layout = packing.LAYOUT

    @classmethod
    def of(cls, library: Library) -> "NativeBackend":
        threads = f"{library.num_threads} thread{'s' * (library.num_threads > 1)}"
        name = f"native ({library.level}, {threads})"
        return cls(name=name, attention=NativeAttention(library), library=library)

    @property
    def unpacked(self) -> Backend:
        return Backend(rounds_activations=False)  # these kernels round them far more finely, if at all

    def differentiable(self, *, frozen: bool) -> Backend:
        if frozen:
            return FrozenGradients(library=self.library, sampler=self)
        return NativeGradients(library=self.library)

    @property
    def deterministic(self) -> Backend:
        if "attention" not in self.batch_invariant:
            return super().deterministic
        return replace(self, pins_rounding=True)

    def with_attention(self, attention: AttentionBackend, its_kernels: frozenset[str] = frozenset()) -> Self:
        """Another attention pays for padding, so it gets more sizes."""
        return replace(super().with_attention(attention, its_kernels), tuning=CPU_TUNING)

    def fuse(self, function: Callable) -> Callable:
        return fused(function)

    def pack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return packing.pack(self.library, matrix)

    def unpack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        return packing.unpack(self.library, matrix)

    def _stored_rows(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Shaped[Array, "tokens in"]:
        return packing.stored_rows(self.library, matrix, ids)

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
        """Rows that are not multiplied become zeros."""
        form, weight, scale, _, bias, order = matrix
        if activation not in ACTIVATION_NUMBERS:  # one that a user's family added
            y = self.matmul(x, matrix, expert, norm, num_live_rows=num_live_rows)
            return epilogue(y, None, form.gated, activation, residual)
        if x.shape[1:] != (form.in_size,):  # padding would hide a small difference from the kernel
            raise TypeError(f"a matrix of {form.in_size} inputs cannot multiply an array of shape {x.shape}")
        if order is not None:
            if expert is not None:
                order = jnp.repeat(order, expert, axis=0, total_repeat_length=len(x))
            x, norm = reorder_inputs(self.norm(x, norm), order, form.in_shards), None
        counts = num_live_rows if expert is None else expert
        inputs, settings = _norm_arguments("x", norm)
        packed_inputs, packed_settings = packing.arguments(matrix)
        inputs |= {"x": _floats(x), **packed_inputs, "bias": _flat(bias, weight.shape[0])}
        if counts is not None:
            inputs["counts"] = counts.astype(jnp.int32).reshape(-1)
        if not form.group_size:
            inputs["scale"] = _flat(scale, weight.shape[0])
        if residual is not None:
            inputs["residual"] = residual.astype(jnp.float32).reshape(len(x), -1)
        narrow = form.dtype == jnp.bfloat16
        settings |= {
            **packed_settings,
            "activation": ACTIVATION_NUMBERS[activation],
            "narrow": narrow,
            "integers": narrow and form.int8_activations,
        }
        shape = form.out_shape[1:] if form.gated and activation else form.out_shape
        (y,) = self.library.call("matmul", inputs, {"y": _array(len(x), math.prod(shape))}, settings)
        return y.reshape(len(x), *shape)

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

    def add(
        self, x: Float[Array, "tokens size"], y: Float[Array, "tokens size"], factor: float
    ) -> Float[Array, "tokens size"]:
        """XLA would do this as fast, but would cut a layer's one native call in two."""
        inputs = {"x": x.astype(jnp.float32), "y": y.astype(jnp.float32)}
        return self.library.call("add", inputs, {"sum": _array(*x.shape)}, {"factor": factor})[0]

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
        if cos_sin is not None and 2 * cos_sin.shape[2] < size:  # the kernel rotates only whole heads
            q, k, v = self.split_heads(qkv, np.dtype(np.float32), q_norm, k_norm)
            return rotated(q, cos_sin).astype(dtype), rotated(k, cos_sin).astype(dtype), v.astype(dtype)
        q_gains, q_settings = _norm_arguments("q", q_norm)
        k_gains, k_settings = _norm_arguments("k", k_norm)
        heads = {"q": kv_heads * (members - 2), "k": kv_heads, "v": kv_heads}
        inputs = {"qkv": qkv, "cos_sin": cos_sin, **q_gains, **k_gains}
        results = {name: _array(tokens, count, size, dtype=dtype) for name, count in heads.items()}
        q, k, v = self.library.call("split_heads", inputs, results, q_settings | k_settings)
        return q, k, v

    def full_attention(self, q: Patches, k: Patches, v: Patches, count: Int[Array, ""] | None) -> Patches:
        """Run the paged kernel on one sequence, in pages of its own, whose tokens all see the last."""
        size, heads, head_dim = q.shape
        spec, num_blocks = AttentionSpec(heads, heads, head_dim, 1.0), -(-size // _PATCHES_IN_A_BLOCK)
        paging = Paging(num_blocks, _PATCHES_IN_A_BLOCK, q.dtype, 1, num_blocks)
        live = jnp.asarray(size if count is None else count, jnp.int32)
        table = jnp.concatenate([jnp.full(2, live), jnp.arange(num_blocks, dtype=jnp.int32)])[None]
        metadata = table, jnp.zeros(size, jnp.int32), jnp.full(size, live - 1)
        attention = NativeAttention(self.library)
        pages = _reserve(self.library, attention.cache_type(spec, paging))
        return attention.attend(pages, q, k, v, metadata, AttentionParams(), spec, paging)[0]

    def empty_state(self, spec: RecurrentSpec, slots: int) -> RecurrentState:
        return jax.tree.map(lambda array_type: _reserve(self.library, array_type), spec.state_types(slots))

    def recur(
        self,
        state: RecurrentState,
        projected: Projected,
        rates: Rates | None,
        table: StateTable,
        params: RecurrentParams,
        spec: RecurrentSpec,
    ) -> tuple[Mixed, RecurrentState]:
        pools = {name: array for name, array in state._asdict().items() if array is not None}
        inputs = {**pools, "projected": projected, "rates": rates, "table": table, **params._asdict()}
        results = {"out": _array(len(projected), *spec.mixed_shape)}
        results |= {f"new_{name}": _array(*array.shape) for name, array in pools.items()}
        out, *new = self.library.call(spec.operation, inputs, results, vars(spec))
        return out, state._replace(**dict(zip(pools, new, strict=True)))

    def best(self, logits: Logits, num_valid_ids: int) -> tuple[TokenIds, Bool[Array, "logits_rows"]]:
        results = dict.fromkeys(["tokens", "finite"], _array(len(logits), dtype=np.int32))
        tokens, finite = self._call_on_logits(logits, num_valid_ids, "best", {}, results)
        return tokens, finite != 0

    def sample(self, logits: Logits, num_valid_ids: int, settings: SamplingSettings[Array]) -> TokenIds:
        results = {"tokens": _array(len(logits), dtype=np.int32)}
        return self._call_on_logits(logits, num_valid_ids, "sample", settings._asdict(), results)[0]

    def truncated(
        self, logits: Logits, num_valid_ids: int, chosen: TokenIds, settings: SamplingSettings[Array]
    ) -> Float[Array, "logits_rows num_valid_ids"]:
        inputs = {name: getattr(settings, name) for name in ("temperature", "top_p", "min_p", "top_k")}
        results = {"result": _array(len(logits), num_valid_ids)}
        inputs["chosen"] = chosen
        return self._call_on_logits(logits, num_valid_ids, "truncate", inputs, results)[0]

    def score(self, logits: Logits, num_valid_ids: int, token_ids: TokenIds, num_top: int) -> Scores[Array]:
        ids, ranks = _array(len(logits), 1 + num_top, dtype=np.int32), _array(len(logits), dtype=np.int32)
        results = {"ids": ids, "logprobs": _array(*ids.shape), "ranks": ranks}
        inputs = {"tokens": token_ids}
        return Scores(*self._call_on_logits(logits, num_valid_ids, "score", inputs, results, num_top=num_top))

    def entropy(self, logits: Logits) -> Float[Array, "logits_rows"]:
        """Take a row at a time, because XLA chooses the order of a sum by the number of rows."""
        return jax.lax.map(super().entropy, logits[:, None])[:, 0]

    def _call_on_logits(
        self, logits: Logits, num_valid_ids: int, kernel: str, inputs: dict, results: dict, **settings: int
    ) -> list[Array]:
        inputs = {"logits": logits.astype(jnp.float32), **inputs}
        return list(self.library.call(kernel, inputs, results, {"num_tokens": num_valid_ids, **settings}))


def _array(*shape: int, dtype: np.dtype | type = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _reserve(library: Library, array_type: jax.ShapeDtypeStruct) -> Array:
    """Allocate an array without writing to it, so that it takes no memory until it is used."""
    return library.call("reserve", {}, {"cache": array_type}, {})[0]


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
