"""Decides whether a model's results are bit-identical under any schedule, from the operations that it uses.

The model is traced on a backend that only records its calls. Each recorded operation must be one that the
engine's backend declares batch invariant. What is left in the trace is the model's own arithmetic, which
must treat each token alone, and must not add up floats in an order that the compiler chooses.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jaxtyping import Array, Float, Int, Shaped

from tpullm.config import EngineConfig
from tpullm.errors import ConfigError
from tpullm.executor.compat import nested_jaxprs
from tpullm.executor.token_axis import telling_length, token_dependence
from tpullm.kernels.backend import Backend
from tpullm.kernels.contract import AttentionParams, AttentionSpec
from tpullm.kernels.operands import DeviceMatrix, Normalization
from tpullm.kernels.states import Mixed, RecurrentParams, RecurrentSpec
from tpullm.kernels.xla.matmul import epilogue
from tpullm.layers.context import Context, SiteHooks
from tpullm.layers.decoder import Decoder, ForwardContext, Layer, LayerExtras, Residual, Tokens, VisionDecoder
from tpullm.layers.loader import with_backend
from tpullm.layers.rope import Positional, Rotation

_ELEMENTWISE = """abs add ceil clamp cos div eq erf erfc exp exp2 expm1 floor ge gt integer_pow is_finite le
    log log1p logistic lt max min mul ne neg pow rem round rsqrt select_n sign sin sqrt square sub tanh"""
_UNROUNDED = """argmax argmin bitcast_convert_type broadcast_in_dim concatenate convert_element_type copy
    dynamic_slice dynamic_update_slice gather iota name pad reduce_max reduce_min reshape rev scatter slice
    sort split squeeze stack stop_gradient tile top_k transpose unstack"""
_INVARIANT_PRIMITIVES = frozenset(f"{_ELEMENTWISE} {_UNROUNDED}".split())
_CONTROL_FLOW = "closed_call cond custom_jvp_call custom_vjp_call jit remat2 scan while"


def require_batch_invariance(model: Decoder, backend: Backend, config: EngineConfig) -> None:
    """Raise ConfigError, naming the operation, unless all that the model does is batch invariant."""
    _require_declared(backend, _operations_of_options(config))
    recorder = _Recorder()
    model = with_backend(model, recorder)
    if isinstance(model, VisionDecoder):
        recorder.operations.add("full_attention")
    one_token = _trace(model, recorder, 1)
    length = telling_length(one_token, 5)
    sequence = _trace(model, recorder, length)
    quantized = f"quantization={config.quantization!r}" if config.quantization else "a quantized checkpoint"
    causes = {name: quantized if name == "quantized_matmul" else "this model" for name in recorder.operations}
    _require_declared(backend, dict(sorted(causes.items())))

    refusal = "deterministic=True cannot vouch for this model's own arithmetic"
    if primitive := next(_unvouched_primitives(sequence), None):
        raise ConfigError(
            f"{refusal}: the rounding of its {primitive!r} may depend on the batch. Sums that go through "
            "the layers of tpullm.layers are batch invariant"
        )
    if dependence := token_dependence(one_token, sequence, length):
        raise ConfigError(f"{refusal}: {dependence}")


def _operations_of_options(config: EngineConfig) -> dict[str, str]:
    """Return the operations that an engine needs whatever its model is, each with what asks for it."""
    attention = f"attention_backend={config.attention_backend!r}"
    causes = {"attention": attention, "split_heads": "attention", "sample": "sampling"}
    if config.tensor_parallel_size > 1:
        causes["all_reduce"] = f"tensor_parallel_size={config.tensor_parallel_size}"
    if config.kv_cache_dtype == "fp8":
        causes["fp8_attention"] = "kv_cache_dtype='fp8'"
    if config.max_loras:
        causes["low_rank"] = f"max_loras={config.max_loras}"
    return causes


def _require_declared(backend: Backend, causes: dict[str, str]) -> None:
    if missing := [operation for operation in causes if operation not in backend.batch_invariant]:
        raise ConfigError(
            f"deterministic=True has not been verified with {causes[missing[0]]} on these kernels "
            f"({backend.name}), which do not declare {', '.join(map(repr, missing))} batch invariant here"
        )


def _unvouched_primitives(closed: ClosedJaxpr) -> Iterator[str]:
    for equation in closed.jaxpr.eqns:
        types = [atom.aval for atom in (*equation.invars, *equation.outvars)]
        rounds = any(jnp.issubdtype(array.dtype, jnp.inexact) for array in types)  # type: ignore[attr-defined]
        if equation.primitive.name in _CONTROL_FLOW.split():
            for body in nested_jaxprs(equation):
                yield from _unvouched_primitives(body)
        elif rounds and equation.primitive.name not in _INVARIANT_PRIMITIVES:
            yield equation.primitive.name


def _trace(model: Decoder, recorder: "_Recorder", num_tokens: int) -> ClosedJaxpr:
    """Trace the logits of every token. Their indices are each token's own, as `token_dependence` allows."""

    def logits(model: Decoder, token_ids: Int[Array, "tokens"], positions: Int[Array, "tokens"]) -> Array:
        tokens = Tokens(token_ids, positions, jnp.arange(num_tokens))
        return model.ends.logits(model(tokens, _RecordingContext(recorder, positions)))

    integers = jax.ShapeDtypeStruct((num_tokens,), jnp.int32)
    return jax.make_jaxpr(logits)(model, integers, integers)


@dataclass(frozen=True, kw_only=True)
class _Recorder(Backend):
    """Each operation records its name, and gives a stand-in that depends on the same tokens as its result."""

    operations: set[str] = field(default_factory=set, compare=False)

    def stand_in(self, name: str, shape: tuple[int, ...], *inputs: Shaped[Array, "rows ..."]) -> Array:
        self.operations.add(name)
        peaks = (x.astype(jnp.float32).max(axis=tuple(range(1, x.ndim))) for x in inputs)
        return jax.lax.broadcast_in_dim(reduce(jnp.add, peaks), (len(inputs[0]), *shape), (0,))

    def matmul(
        self,
        x: Float[Array, "tokens in"],
        matrix: DeviceMatrix,
        expert: Array | None = None,
        norm: Normalization | None = None,
        activation: str | None = None,
        residual: Array | None = None,
        num_live_rows: Array | None = None,
    ) -> Array:
        name = "quantized_matmul" if matrix.form.bits else "matmul"
        y = self.stand_in(name, matrix.form.out_shape, self.norm(x, norm))
        return epilogue(y, None, matrix.form.gated, activation, residual)

    def dispatch(
        self, run: Callable, x: Array, experts: Array, num_experts: int, weights: Array | None
    ) -> Array:
        rows = self.stand_in("run_experts", x.shape[1:], x, experts, x if weights is None else weights)
        return jnp.broadcast_to(run(rows, None, None)[:, None], (*experts.shape, x.shape[1]))

    def run_experts(self, experts: Callable, rows: Array, counts: Array | None, tile: int) -> Array:
        return experts(rows, None)

    def lookup(self, matrix: DeviceMatrix, ids: Int[Array, "tokens"]) -> Array:
        return self.stand_in("lookup", (matrix.form.in_size,), ids)

    def norm(self, x: Array, norm: Normalization | None) -> Array:
        return self.stand_in("norm", x.shape[1:], x)

    def logsumexp(self, x: Array) -> Array:
        return self.stand_in("logsumexp", (1,), x)


class _RecordingContext(Context, ForwardContext):
    def __init__(self, recorder: _Recorder, positions: Int[Array, "tokens"]) -> None:
        self.hooks, self._recorder, self._positions = SiteHooks(), recorder, positions
        self._traced: set[object] = set()

    def run_layer(self, index: int, layer: Layer, x: Residual, extras: LayerExtras) -> Residual:
        """One layer of each structure is enough."""
        if (structure := jax.tree.structure(layer)) in self._traced:
            return x
        self._traced.add(structure)
        self.per_layer_embedding = extras.embedding
        return layer(x, self)

    def rotation(self, rope: Positional) -> Rotation:
        return rope(self._positions)

    def attend(
        self, cache_spec: AttentionSpec, q: Array, k: Array, v: Array, params: AttentionParams
    ) -> Array:
        self.shared_kv = k, v
        shape = (q.shape[1], cache_spec.value_dim)
        return self._recorder.stand_in("attention", shape, q, k, v).astype(q.dtype)

    def recur(
        self, cache_spec: RecurrentSpec, projected: Array, rates: Array | None, params: RecurrentParams
    ) -> Mixed:
        inputs = [projected] if rates is None else [projected, rates]
        return self._recorder.stand_in(cache_spec.operation, cache_spec.mixed_shape, *inputs)
