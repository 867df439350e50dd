"""Small cases on which a backend's kernels must give what their XLA forms give.

An engine on an accelerator runs those that its model needs before it trusts the kernels, and `tpullm doctor`
runs one of each kind.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tpullm.batch.inputs import Ragged
from tpullm.batch.plan import NO_BLOCK
from tpullm.batch.sampling import RowSettings, SamplingMetadata
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.operands import TENSOR, DeviceMatrix, Normalization, Texts, WeightFormat
from tpullm.kernels.states import (
    ConvParams,
    ConvSpec,
    DeltaParams,
    DeltaSpec,
    KdaSpec,
    MambaParams,
    MambaSpec,
    RecurrentParams,
    RecurrentSpec,
    state_table,
)
from tpullm.kernels.xla.reference import ReferenceAttention

FLOAT32 = np.dtype(np.float32)
Normal = Callable[..., Any]
"""It draws an array of a shape."""
RecurrentInputs = tuple[np.ndarray, np.ndarray | None, RecurrentParams]
"""A layer's projections, its rates and its parameters."""


class Case:
    operation: ClassVar[str]
    """Its name among `Backend.kernels`."""
    dtype: np.dtype
    """What the operands are rounded to."""

    def require_support(self, backend: Backend) -> None:
        """Raise ConfigError if the backend refuses such a layer. This runs nothing."""

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> Any:
        raise NotImplementedError

    def difference(self, backend: Backend, device: jax.Device) -> str | None:
        """Run the case on a device, and say how the backend's results differ, if by more than rounding."""
        reference = Backend(attention=ReferenceAttention(), rounds_activations=backend.rounds_activations)
        with jax.default_device(device):
            both = [self.results(one, np.random.default_rng(0), device) for one in (backend, reference)]
        tolerance = 1e-4 if self.dtype == FLOAT32 else 2e-2
        for found, expected in zip(*map(jax.tree.leaves, jax.device_get(both)), strict=True):
            size = np.abs(np.nan_to_num(expected.astype(float), neginf=0)).max()
            allowed = 0 if expected.dtype.kind == "i" else tolerance * size
            is_close = np.isclose(found.astype(float), expected.astype(float), rtol=0, atol=allowed)
            if not is_close.all():
                return f"{(~is_close).sum():,} of {is_close.size:,} results differ from XLA's"
        return None


@dataclass(frozen=True)
class AttentionCase(Case):
    spec: AttentionSpec
    dtype: np.dtype
    kv_dtype: np.dtype
    block_size: int
    operation = "attention"

    _STEPS = (([0, 0], [300, 41], 512), ([300, 41, 0], [1, 5, 3], 16))
    """A prefill and a mixed step: each row's start, its new tokens, and the padded size."""

    def __str__(self) -> str:
        spec = self.spec
        features = [
            name for name in ("window", "chunk", "soft_cap", "latent", "bidirectional") if vars(spec)[name]
        ]
        heads = f"{spec.num_heads}/{spec.num_kv_heads} heads of {spec.head_dim}"
        return ", ".join([f"attention in {self.dtype}", heads, *features, f"{self.kv_dtype} KV"])

    @property
    def paging(self) -> Paging:
        blocks = -(-320 // self.block_size)
        return Paging(3 * blocks, self.block_size, self.kv_dtype, 3, blocks)

    def require_support(self, backend: Backend) -> None:
        backend.attention.cache_type(self.spec, self.paging)

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> list[np.ndarray]:
        spec, paging = self.spec, self.paging
        tables = rng.permutation(paging.num_blocks).astype(np.int32).reshape(3, -1)
        scale = jnp.float32(0.5) if paging.dtype.itemsize == 1 else None
        params = AttentionParams(jnp.asarray(rng.normal(size=spec.num_heads), jnp.float32), scale, scale)
        attend = jax.jit(partial(backend.attention.attend, spec=spec, paging=paging), donate_argnums=0)
        cache, outputs = jax.jit(partial(backend.empty_pages, spec, paging))(), []
        for starts, counts, size in self._STEPS:
            ragged = Ragged.of(starts, counts, tables[: len(starts)], paging.block_size)
            if spec.bidirectional:  # the last two tokens see each other
                ragged = replace(ragged, ahead=np.array([0] * (sum(counts) - 2) + [1, 0], np.int32))
            heads = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
            q, k, v = (rng.normal(size=(size, n, spec.head_dim)).astype(self.dtype) for n in heads)
            v = k[..., : spec.latent] if spec.latent else v
            out, cache = attend(cache, q, k, v, backend.attention.prepare(ragged, size, spec, paging), params)
            outputs += np.split(np.asarray(out), ragged.query_starts[1:])[:-1]
        return outputs


@dataclass(frozen=True)
class DenseAttentionCase(Case):
    """The attention that training uses, and its gradients."""

    spec: AttentionSpec
    dtype: np.dtype
    operation = "dense_attention"

    _LENGTHS = (150, 50)

    def __str__(self) -> str:
        return f"attention's gradient in {self.dtype}, heads of {self.spec.head_dim}"

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> Any:
        spec, lengths = self.spec, self._LENGTHS
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])[None]
        ends, columns = (
            np.cumsum(lengths, dtype=np.int32).repeat(lengths),
            np.arange(sum(lengths), dtype=np.int32),
        )
        texts = Texts(positions, positions, ends[None], columns[None], None)  # attention reads no parents
        attention = backend.differentiable(frozen=True).dense_attention

        def run(q: Array, k: Array, v: Array, by_out: Array) -> tuple[Array, Any]:
            attend = partial(attention, params=AttentionParams(), spec=spec, texts=texts)
            out, pull_back = jax.vjp(attend, q, k, v)
            return out, pull_back(by_out)

        heads = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads, spec.num_heads)
        return jax.jit(run)(
            *(rng.normal(size=(sum(lengths), n, spec.head_dim)).astype(self.dtype) for n in heads)
        )


@dataclass(frozen=True)
class MatmulCase(Case):
    """A `WeightFormat`, less its outputs and its devices."""

    dtype: np.dtype
    in_size: int
    codes: np.dtype
    bits: int | None = None
    scales: np.dtype | None = None
    group_size: int | None = None
    has_zeros: bool = False
    int8_activations: bool = False
    stacked: bool = False
    operation = "matmul"

    _OUTPUTS = 200
    _COUNTS = ((1, 0, 4), (70, 9, 0))
    """The rows of three experts, in a decode and in a prefill."""

    @classmethod
    def of(cls, form: WeightFormat) -> "MatmulCase":
        scales = None if form.scale_type is None else form.scale_type.dtype
        stored = form.weight_type.dtype, form.bits, scales, form.group_size, form.zero_type is not None
        return cls(form.dtype, form.in_size, *stored, form.int8_activations, form.stacked)

    def __str__(self) -> str:
        codes = self.codes.name if self.bits != 4 else "mxfp4" if self.scales == np.uint8 else "int4"
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        name = "experts" if self.stacked else "matmul"
        return (
            f"{name} in {self.dtype}, {self.in_size} inputs, {codes}{groups}{' with zeros' * self.has_zeros}"
        )

    def require_support(self, backend: Backend) -> None:
        form = self._form(jax.sharding.AbstractMesh((1,), (TENSOR,)))
        backend.pack(DeviceMatrix(form, form.weight_type, form.scale_type, form.zero_type))  # type: ignore[arg-type]

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> list[Array]:
        form, *arrays = backend.pack(self.matrix(rng, device))

        def multiply(arrays: list[Array], x: Float[Array, "rows in"], expert: Array | None = None) -> Array:
            # Experts must give as many numbers as they take.
            y = backend.matmul(x[:, : self.in_size], DeviceMatrix(form, *arrays), expert)
            return jnp.pad(y, ((0, 0), (0, x.shape[1] - self._OUTPUTS)))

        def run(arrays: list[Array], x: Array, counts: Array) -> Array:
            if self.stacked:
                return backend.run_experts(jax.tree_util.Partial(multiply, arrays), x, counts, 16)
            return multiply(arrays, x)

        outputs = []
        for counts in self._COUNTS:
            # Rounding to int8, by the token or by 32 inputs, changes none of these.
            x = rng.integers(-127, 128, (sum(counts), max(self.in_size, self._OUTPUTS))).astype(np.float32)
            x[:, ::32] = 127
            outputs.append(jax.jit(run)(arrays, x / 128, np.array(counts, np.int32)))
        return outputs

    def _form(self, mesh: Any) -> WeightFormat:
        typed = partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
        out = (3, self._OUTPUTS) if self.stacked else (self._OUTPUTS,)
        by_group = (*out, self.in_size // self.group_size) if self.group_size else out
        return WeightFormat(
            self.dtype,
            typed((*out, self.in_size // 2 if self.bits == 4 else self.in_size), self.codes),
            None if self.scales is None else typed(by_group, self.scales),
            typed(by_group, np.uint8) if self.has_zeros else None,
            self.bits,
            self.int8_activations,
            stacked=self.stacked,
        )

    def matrix(self, rng: np.random.Generator, device: jax.Device) -> DeviceMatrix:
        form = self._form(jax.sharding.Mesh([device], (TENSOR,)))
        shape, scale, zero = form.weight_type.shape, None, None
        weight = rng.integers(256, size=shape) if self.codes.kind in "iu" else rng.normal(size=shape)
        if form.scale_type is not None:
            powers = rng.integers(-6, -3, form.scale_type.shape)
            scale = (127 + powers if form.is_mxfp4 else 2.0**powers).astype(form.scale_type.dtype)
        if form.zero_type is not None:
            zero = rng.integers(16 if self.bits == 4 else 256, size=form.zero_type.shape, dtype=np.uint8)
        arrays = weight.astype(self.codes), scale, zero, rng.normal(size=shape[:-1]).astype(self.dtype)
        return DeviceMatrix(form, *jax.device_put(arrays, form.weight_type.sharding))


@dataclass(frozen=True)
class NormCase(Case):
    """The norms that are part of other operations: one before a product, and those of the heads."""

    dtype: np.dtype
    operation = "split_heads"

    def __str__(self) -> str:
        return f"norms and RoPE in {self.dtype}"

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> Any:
        size, head_dim = 576, 40  # the product's 200 outputs are three queries, a key and a value
        form, *arrays = backend.pack(MatmulCase(self.dtype, size, self.dtype).matrix(rng, device))

        def run(arrays: list[Array], x: Array, gains: Array, cos_sin: Array) -> tuple[Array, ...]:
            norm = Normalization(1e-5, gains[0], gains[1], centred=True)
            qkv = backend.matmul(x, DeviceMatrix(form, *arrays), norm=norm).reshape(len(x), 1, -1, head_dim)
            q_norm, k_norm = (Normalization(1e-6, gain[:head_dim], offset=1) for gain in gains)
            return backend.split_heads(qkv, self.dtype, q_norm, k_norm, cos_sin)

        x, cos_sin = (rng.normal(1, 1, shape).astype(np.float32) for shape in [(5, size), (2, 5, 16)])
        return jax.jit(run)(arrays, x, rng.normal(size=(2, size)).astype(self.dtype), cos_sin)


@dataclass(frozen=True)
class AdapterCase(Case):
    rank: int
    operation = "low_rank"
    dtype = FLOAT32

    def __str__(self) -> str:
        return f"adapters of rank {self.rank}"

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> Array:
        shapes = (24, 256), (3, self.rank, 256), (3, self.rank, 384)
        x, down, up = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
        return jax.jit(backend.low_rank)(x, down, up, rng.integers(-1, 3, len(x), np.int32))


@dataclass(frozen=True)
class RecurrentCase(Case):
    """A prefill from no state, a decode in place, and a row whose last three tokens are drafts."""

    spec: RecurrentSpec
    dtype = FLOAT32

    def inputs(self, normal: Normal, num_tokens: int) -> RecurrentInputs:
        raise NotImplementedError

    def require_support(self, backend: Backend) -> None:
        jax.eval_shape(partial(backend.empty_state, self.spec, 1))

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> Any:
        def normal(*shape: int) -> np.ndarray:
            return rng.normal(0, 0.7, shape).astype(np.float32)

        ragged = Ragged.of([0] * 3, [70, 1, 5], np.zeros((3, 1), np.int32), 128)
        kept_source_target = np.array([[70, NO_BLOCK, 0], [1, 1, 1], [2, 2, 3]], np.int32)
        state = jax.tree.map(lambda kind: normal(*kind.shape), self.spec.state_types(4))
        projected, rates, params = self.inputs(normal, ragged.num_tokens)
        table = state_table(ragged, kept_source_target, 4)
        return jax.jit(partial(backend.recur, spec=self.spec))(state, projected, rates, table, params)


@dataclass(frozen=True)
class DeltaCase(RecurrentCase):
    spec: DeltaSpec
    operation = DeltaSpec.operation

    def __str__(self) -> str:
        return f"delta rule, keys of {self.spec.key_dim} and values of {self.spec.value_dim}"

    def inputs(self, normal: Normal, num_tokens: int) -> RecurrentInputs:
        spec, heads = self.spec, self.spec.key_heads
        projected = normal(num_tokens, heads, spec.channels + spec.group * spec.value_dim)
        rates = normal(num_tokens, heads, 1 + spec.decays, spec.group)
        taps, log_rate = normal(heads, spec.width, spec.channels), normal(heads, spec.group) - 2
        rate_bias = normal(heads, spec.decays * spec.group)
        return projected, rates, DeltaParams(taps, log_rate, rate_bias, normal(spec.value_dim))


class KdaCase(DeltaCase):
    operation = KdaSpec.operation

    def __str__(self) -> str:
        return f"Kimi's {super().__str__()}"


@dataclass(frozen=True)
class MambaCase(RecurrentCase):
    spec: MambaSpec
    operation = MambaSpec.operation

    def __str__(self) -> str:
        return f"Mamba-2, states of {self.spec.key_dim} and heads of {self.spec.value_dim}"

    def inputs(self, normal: Normal, num_tokens: int) -> RecurrentInputs:
        spec, heads = self.spec, self.spec.key_heads
        projected = normal(num_tokens, heads, spec.channels + spec.group * (spec.value_dim + 1))
        taps, bias = normal(spec.width, heads, spec.channels), normal(heads, spec.channels)
        log_rate, step_bias, skip = normal(3, heads * spec.group)
        return projected, None, MambaParams(taps, bias, log_rate - 2, step_bias, skip)


@dataclass(frozen=True)
class ConvCase(RecurrentCase):
    spec: ConvSpec
    operation = ConvSpec.operation

    def __str__(self) -> str:
        return f"short convolution, {self.spec.channels} channels over {self.spec.width} tokens"

    def inputs(self, normal: Normal, num_tokens: int) -> RecurrentInputs:
        channels = self.spec.channels
        params = ConvParams(normal(self.spec.width, channels), normal(channels))
        return normal(num_tokens, 3, channels), None, params


@dataclass(frozen=True)
class SamplingCase(Case):
    operation = "sample"
    dtype = FLOAT32

    _SETTINGS = (
        (1, 1, 0, 0),
        (0, 1, 0, 0),
        (0.7, 0.5, 0, 0),
        (2, 1, 0, 5),
        (1, 1, 0.1, 0),
        (2, 0.6, 0.05, 40),
    )
    """The temperature, top_p, min_p and top_k."""
    _VOCAB, _VALID_IDS = 9000, 8990

    def __str__(self) -> str:
        return "sampling"

    def results(self, backend: Backend, rng: np.random.Generator, device: jax.Device) -> tuple[Array, Array]:
        rows = [RowSettings(*row, seed, 3, 7) for seed, row in enumerate(2 * self._SETTINGS)]
        settings: Any = SamplingMetadata.of(rows).settings
        # With many ties, no cut is so near its edge that rounding could move it.
        logits = np.round(rng.normal(0, 8, (len(rows), self._VOCAB))).astype(np.float32) / 4

        def choose(logits: Array, settings: Any) -> tuple[Array, Array]:
            token_ids = backend.sample(logits, self._VALID_IDS, settings)
            return token_ids, backend.truncated(logits, self._VALID_IDS, token_ids, settings)

        return jax.jit(choose)(logits, settings)
