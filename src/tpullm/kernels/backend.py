"""`Backend` says what a platform can do. Its methods are the XLA forms, which other backends replace."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from tpullm.kernels.contract import AttentionBackend, AttentionSpec, Paging, block_axis, extensions_of
from tpullm.kernels.operands import DeviceMatrix, Normalization, Texts, WeightFormat
from tpullm.kernels.states import (
    Mixed,
    Projected,
    Rates,
    RecurrentParams,
    RecurrentSpec,
    RecurrentState,
    StateTable,
)
from tpullm.kernels.xla import dense, grouped, recurrent
from tpullm.kernels.xla.attention import GpuXlaAttention, XlaAttention
from tpullm.kernels.xla.matmul import Inputs, Product, dot, epilogue, matmul, reorder_inputs
from tpullm.kernels.xla.recurrent_forms import FORMS
from tpullm.kernels.xla.sampling_ops import SamplingOps

Heads = Float[Array, "tokens _ head_dim"]


@dataclass(frozen=True)
class Tuning:
    """A backend's default limits, its padded sizes, and how it compiles. The defaults suit a GPU."""

    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    block_size: int = 16
    token_sizes: Sequence[int] = (16, 32, 64, 128, 256, 512, 1024, 2048)
    """The sizes that a step's tokens are padded to. Past the last, they double."""
    logits_sizes: Sequence[int] = (16, 64, 128, 256)
    """The sizes that logits rows are padded to. More than the last go in chunks, which bounds memory."""
    max_one_program_tokens: int = sys.maxsize
    """A pass of more tokens calls a program for each layer, which compiles far sooner.

    One program for all lets an accelerator overlap each layer's transfers with the one before.
    """
    max_one_program_layers: int = sys.maxsize
    """A deeper model takes so long to compile that it has one program only for small passes."""
    least_training_stream: int = 0
    """With fewer numbers in its residual stream, a trainer's pass would wait for the host between layers."""
    fixed_shapes: bool = False
    """Whether every token goes through the same programs, in passes of the one token size."""
    compiler_options: Mapping[str, object] = field(default_factory=dict)
    token_cost: float = 1 / 200
    """A token's arithmetic, as a share of the time that it takes to read the weights."""
    bfloat16_share: float = 1
    """The share of their bytes that bfloat16 weights take once they are packed."""

    @property
    def longest_pass(self) -> int:
        """A step of more tokens than this is run as several passes."""
        return self.token_sizes[0] if self.fixed_shapes else sys.maxsize

    def for_depth(self, num_layers: int) -> "Tuning":
        if num_layers <= self.max_one_program_layers:
            return self
        return replace(self, max_one_program_tokens=64)


TPU_TUNING = Tuning(block_size=128, max_one_program_layers=48)
# The first pass counts a donated pool twice, and then saves memory that is not short. The second joins the
# matrices of products that share an input, by copying them at every step.
GPU_TUNING = Tuning(compiler_options={"xla_disable_hlo_passes": "rematerialization,dot-merger"})


@dataclass(frozen=True, kw_only=True)
class Backend(SamplingOps):
    """An engine chooses one, and its layers hold it. A subclass is tested against these forms."""

    name: str = "xla"
    attention: AttentionBackend = field(default=XlaAttention(), hash=False)  # a user's may have no hash
    tuning: Tuning = field(default=Tuning(), compare=False)
    kernels: frozenset[str] = frozenset()
    """The operations that are not their XLA forms, and that `checks.py` must therefore hold to them."""
    batch_invariant: frozenset[str] = frozenset()
    """The operations that give a row the same bits in any batch, which `deterministic=True` needs.

    Most are named for their methods. Others are "attention", "fp8_attention", "quantized_matmul" and
    "all_reduce".
    """
    pins_rounding: bool = False
    """Whether a plain pass must round wherever a pass with interventions is cut into programs."""
    rounds_activations: bool = True
    """Whether `matmul` rounds the activations to int8 where a matrix's format allows it."""
    samples_on_shards: ClassVar[bool] = True
    """Whether tokens can be chosen from logits that stay split between devices."""
    lazy_states: ClassVar[bool] = False
    """Whether a slot of recurrent state takes no memory until it is written."""
    grouped_matmuls: ClassVar[bool] = False
    """Whether one `matmul` runs all experts. Its `expert` is then the number of rows of each."""
    reads_by_address: ClassVar[bool] = False
    """Whether a program can be given a table of its weights' addresses in place of the weights."""
    layout: ClassVar[str | None] = None
    """Backends that name the same one hand each other their packed matrices as they are."""

    @property
    def is_emulated(self) -> bool:
        """Whether a CPU stands in for the kernels' own device, so that their speed means nothing."""
        return False

    # ---- Variants

    @property
    def unpacked(self) -> "Backend":
        """The closest backend of XLA forms. Its matrices are laid out as in `engine.params`."""
        return self

    def differentiable(self, *, frozen: bool) -> "Backend":
        """Return the closest backend that has gradients.

        Its matrices are laid out as in `engine.params`. `frozen` ones need no gradient, and may stay packed.
        """
        return self.unpacked

    @property
    def deterministic(self) -> "Backend":
        """The closest backend with the most batch-invariant operations, even if it is slower."""
        return self

    def with_attention(self, attention: AttentionBackend, its_kernels: frozenset[str] = frozenset()) -> Self:
        """`its_kernels` are those of the backend that the attention comes from, if it comes from one."""
        name = f"{self.name}, with {type(attention).__name__}"
        invariant = self.batch_invariant - {"attention"}
        kernels = self.kernels - {"attention"} | its_kernels & {"attention"}
        return replace(self, name=name, attention=attention, kernels=kernels, batch_invariant=invariant)

    def fuse(self, function: Callable) -> Callable:
        """Return a function to trace in its place, in which this backend's kernels take fewer calls."""
        return function

    # ---- Matrices

    def pack(self, matrix: DeviceMatrix) -> DeviceMatrix:
        """Convert a matrix from the layout of `engine.params` to this backend's, outside `jit`."""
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
        num_live_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "tokens *out"]:
        """Compute `residual + activation(norm(x) @ matrix.T + bias)` in float32.

        `expert` comes from `run_experts`. Rows from `num_live_rows` on are padding, which a backend may skip.
        """
        if expert is not None:
            matrix = grouped.picked_matrix(matrix, expert)
        x = reorder_inputs(self.norm(x, norm), matrix.order, matrix.form.in_shards)
        return epilogue(self._product(x, matrix), matrix.bias, matrix.form.gated, activation, residual)

    def matmul_bytes(self, form: WeightFormat, rows: int) -> int:
        """Count the memory that a kernel's product needs besides its operands and its result."""
        return 0

    def _product(self, x: Inputs, matrix: DeviceMatrix) -> Product:
        return matmul(x, matrix, self.rounds_activations)

    epilogue = staticmethod(epilogue)
    dispatch = staticmethod(grouped.dispatch)

    def run_experts(
        self, experts: Callable, rows: Float[Array, "rows hidden"], counts: Int[Array, "experts"], tile: int
    ) -> Float[Array, "rows hidden"]:
        """Call the pytree `experts(rows, expert)` on rows sorted by expert. The rest become anything."""
        if self.grouped_matmuls:
            return experts(rows, counts)
        return grouped.run_experts(experts, rows, counts, tile)

    def lookup(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Float[Array, "tokens in"]:
        """Gather and dequantize rows of a matrix that has no groups."""
        rows = self._stored_rows(matrix, ids).astype(jnp.float32)
        return rows if matrix.scale is None else rows * matrix.scale.at[ids].get(mode="clip")[:, None]

    def _stored_rows(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Shaped[Array, "tokens in"]:
        return matrix.weight.at[ids].get(mode="clip")

    def low_rank(
        self,
        x: Float[Array, "tokens in"],
        down: Float[Array, "*experts slots rank in"],
        up: Float[Array, "*experts slots rank out"],
        slots: Int[Array, "tokens"],
        expert: Int[Array, "..."] | None = None,
    ) -> Float[Array, "tokens out"]:
        """Compute `x @ down.T @ up` in each token's slot, and 0 in slot -1. `expert` is as in `matmul`."""
        if expert is not None:
            down, up = down[expert], up[expert]
        # Every slot's product is taken: slots are few and thin, and gathering each token's would cost more.
        low = dot(x.astype(jnp.float32), down)
        # A select and not a product: another slot's result may have overflowed.
        low = jnp.where((slots[:, None] == jnp.arange(len(down)))[..., None], low, 0).reshape(len(x), -1)
        return jnp.dot(low, up.reshape(low.shape[1], -1), precision=jax.lax.Precision.HIGHEST)

    # ---- Rows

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

    def add(
        self, x: Float[Array, "tokens size"], y: Float[Array, "tokens size"], factor: float
    ) -> Float[Array, "tokens size"]:
        return x + factor * y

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
        """Return the queries and the keys, normalized and then rotated, and the values."""
        q = self.norm(qkv[:, :, :-2].reshape(len(qkv), -1, qkv.shape[3]), q_norm)
        k = self.norm(qkv[:, :, -2], k_norm)
        if cos_sin is not None:
            q, k = rotated(q, cos_sin), rotated(k, cos_sin)
        return q.astype(dtype), k.astype(dtype), qkv[:, :, -1].astype(dtype)

    # ---- Caches. These run under `jit`, for one device, with the cache donated.

    def serves(self, extension: str) -> bool:
        """Say whether the attention back end names this one of `contract.EXTENSIONS`."""
        return extension in extensions_of(self.attention)

    def empty_pages(self, spec: AttentionSpec, paging: Paging) -> Shaped[Array, "..."]:
        cache = self.attention.cache_type(spec, paging)
        return jnp.zeros(cache.shape, cache.dtype)

    def copy_blocks(
        self,
        cache: Shaped[Array, "*shape"],
        sources: Int[Array, "copies"],
        targets: Int[Array, "copies"],
        spec: AttentionSpec,
        paging: Paging,
    ) -> Shaped[Array, "*shape"]:
        """Copy each source block over its target, in order. A target of `paging.num_blocks` is padding."""
        axis = block_axis(self.attention, spec, paging)
        assert axis is not None, "the planner copies no block unless Limits.copies_blocks"
        size = cache.shape[axis] // paging.num_blocks
        sources = jnp.where(targets < paging.num_blocks, sources, targets)  # padding is copied onto itself

        # A scatter would copy the whole cache to bring this axis first.
        def copy(i: Int[Array, ""], cache: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
            block = jax.lax.dynamic_slice_in_dim(cache, sources[i] * size, size, axis)
            return jax.lax.dynamic_update_slice_in_dim(cache, block, targets[i] * size, axis)

        return jax.lax.fori_loop(0, len(targets), copy, cache)

    def empty_state(self, spec: RecurrentSpec, slots: int) -> RecurrentState:
        return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), spec.state_types(slots))

    def recur(
        self,
        state: RecurrentState,
        projected: Projected,
        rates: Rates | None,
        table: StateTable,
        params: RecurrentParams,
        spec: RecurrentSpec,
    ) -> tuple[Mixed, RecurrentState]:
        """Run a recurrent layer between its projections. `spec.operation` says of which kind it is.

        No other row reads a slot that a row writes, and the row itself only if it keeps all its tokens.
        Slots that a row does not read, and other rows' tokens, may hold NaN: neither may change its result.
        """
        history = recurrent.SlotHistory(state, table, self._ragged_scan)
        mixed = FORMS[spec.operation](history, projected, rates, params, spec)
        return mixed, history.state

    _ragged_scan = staticmethod(recurrent.ragged_scan)

    # ---- With no cache, for training and for vision towers

    dense_attention = staticmethod(dense.dense_attention)
    full_attention = staticmethod(dense.full_attention)
    token_logprobs = staticmethod(dense.token_logprobs)

    def dense_recur(
        self,
        projected: Projected,
        rates: Rates | None,
        params: RecurrentParams,
        spec: RecurrentSpec,
        texts: Texts,
    ) -> Mixed:
        return FORMS[spec.operation](recurrent.TextHistory(texts, spec), projected, rates, params, spec)


XLA = Backend()
GPU_XLA = Backend(attention=GpuXlaAttention(), tuning=GPU_TUNING)


def sizes_up_to(sizes: Sequence[int], limit: int) -> list[int]:
    """Return the padded sizes that counts from 1 to `limit` need."""
    needed = [sizes[0]]
    while needed[-1] < limit:
        needed.append(sizes[len(needed)] if len(needed) < len(sizes) else 2 * needed[-1])
    return needed


def rotated(x: Heads, cos_sin: Float[Array, "2 tokens pairs"]) -> Heads:
    """Apply RoPE, pairing dimension i of a head with dimension i + pairs. Any later ones stay as they are."""
    if (size := 2 * cos_sin.shape[2]) < x.shape[2]:
        return jnp.concatenate([rotated(x[..., :size], cos_sin), x[..., size:]], axis=-1)
    cos, sin = cos_sin[:, :, None, None]
    halves = x.reshape(*x.shape[:2], 2, -1)
    return (halves * cos + halves[:, :, ::-1] * sin * np.array([[-1], [1]], np.float32)).reshape(x.shape)
