"""`engine.model`: the modules that inference runs, with dense attention in place of the paged kind."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from tpullm.arguments import config_check, is_array, request_check
from tpullm.errors import ConfigError, RequestError
from tpullm.layers.decoder import Decoder, Ends, Layer, Residual
from tpullm.layers.lora import Deltas, Factors, adapted, delta_types, fused, origins
from tpullm.layers.lora_targets import Lora, Targets
from tpullm.runtime.programs import WHOLE
from tpullm.runtime.weights import Params, ParamTree
from tpullm.training.dense import dense_attention
from tpullm.training.loops import in_pieces, through

Integers = Int[Array, "batch length"]
Real = Bool[Array, "batch length"]
_LOGITS_AT_ONCE = 256
"""In positions."""


class Model:
    """It holds shapes alone: every call is given its weights."""

    def __init__(self, model: Decoder, mesh: Mesh) -> None:
        self._mesh, self._tree, self._targets = mesh, ParamTree(model), Targets(model)
        self._vocab_size, self._max_length = model.vocab_size, model.max_length
        self._ends_specs = _specs(model.ends)
        self._layer_specs = {jax.tree.structure(layer): _specs(layer) for layer in model.layers}
        self._program = jax.jit(self._logprobs)

    def logprobs(
        self,
        params: Params,
        token_ids: ArrayLike,
        mask: ArrayLike,
        temperature: ArrayLike = 1.0,
        *,
        lora: Lora | None = None,
    ) -> Float[Array, "batch length-1"]:
        """The logprob of each token but the first, given those before it. Pure and differentiable.

        `mask` is 1 on real tokens and 0 on padding, which may be on either side. The result is 0 where a
        token or the one before it is padding.
        """
        ids, real = self._checked_batch(token_ids, mask)
        if not isinstance(temperature, jax.core.Tracer):
            value = np.asarray(temperature)[()] if is_array(temperature) else temperature
            temperature = request_check.number("temperature", value, 0, above=True)
        elif temperature.ndim:
            raise request_check.refuse("temperature", temperature, "one number")
        _check_params(params, self._tree.types)
        factors = (
            [{}] * len(self._targets.shapes) if lora is None else self._targets.match(lora, config_check)
        )
        return self._program(params, factors, ids, real, temperature)

    def init_lora(self, rank: int, *, seed: int = 0, targets: str | Sequence[str] | None = None) -> Lora:
        """A float32 adapter that changes nothing yet. It adds `B @ A` to each matrix, with no further scale.

        `targets` are the ends of matrices' names, such as "q_proj". The default is all that can be adapted.
        """
        rank, names = config_check.integer("rank", rank, 1), self._targets.names
        rng = np.random.default_rng(config_check.integer("seed", seed, 0))
        ends = names if targets is None else config_check.texts("targets", targets)
        chosen = [[name for name in names if f".{name}".endswith(f".{end}")] for end in ends]
        if not chosen or not all(chosen):
            raise config_check.refuse("targets", targets, f"the ends of some of {', '.join(names)}")
        lora = {
            f"layers.{index}.{name}": {
                "A": rng.uniform(-1, 1, (rank, in_size)).astype(np.float32) / in_size**0.5,  # as in PEFT
                "B": np.zeros((out_size, rank), np.float32),
            }
            for index, shapes in enumerate(self._targets.shapes)
            for name, (out_size, in_size) in shapes.items()
            if any(name in some for some in chosen)
        }
        whole = NamedSharding(self._mesh, WHOLE)
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, whole, x.__getitem__), lora)

    def _checked_batch(self, token_ids: ArrayLike, mask: ArrayLike) -> tuple[Array, Array]:
        ids, real = _matrix("token_ids", token_ids, "iu"), _matrix("mask", mask, "biuf")
        if ids.shape != real.shape:
            raise RequestError(
                f"token_ids has shape {ids.shape} and mask has shape {real.shape}; they must agree"
            )
        if not len(ids) or not 2 <= ids.shape[1] <= self._max_length:
            raise RequestError(
                f"token_ids has shape {ids.shape}, and needs a row or more of 2 to {self._max_length} tokens"
            )
        if isinstance(ids, np.ndarray) and isinstance(real, np.ndarray):
            wrong = ids[(real != 0) & ((ids < 0) | (ids >= self._vocab_size))]
            if wrong.size:
                raise request_check.refuse("token_ids", int(wrong[0]), f"from 0 to {self._vocab_size - 1}")
        return ids.astype(np.int32), real != 0

    def _logprobs(
        self, params: Params, factors: list[dict[str, Factors]], ids: Integers, real: Real, temperature: Array
    ) -> Float[Array, "batch length-1"]:
        params = jax.tree.map(lambda x, held: x.astype(held.dtype), params, self._tree.types)
        model, known = self._tree.model(params), (ids >= 0) & (ids < self._vocab_size)
        ids, positions = jnp.where(real & known, ids, 0), jnp.maximum(jnp.cumsum(real, axis=1) - 1, 0)
        embed = self._on_devices(type(model.ends).embed, model.ends, self._ends_specs)
        x = embed(ids.ravel(), positions.ravel())
        x = through(partial(self._layer, positions, real), list(zip(model.layers, factors, strict=True)), x)
        x = x.reshape(*ids.shape, -1)[:, :-1].reshape(-1, x.shape[1])
        scores = self._on_devices(_scores, model.ends, self._ends_specs)(x, ids[:, 1:].ravel(), temperature)
        # Traced ids cannot be refused, so a row with an unknown one is NaN.
        scores = jnp.where((real & ~known).any(axis=1, keepdims=True), jnp.nan, scores.reshape(len(ids), -1))
        return jnp.where(real[:, 1:] & real[:, :-1], scores, 0)

    def _layer(
        self, positions: Integers, real: Real, weights: tuple[Layer, dict[str, Factors]], x: Residual
    ) -> Residual:
        layer, factors = weights
        deltas, types = {}, {}
        for key, origin in origins(layer).items():
            if rank := max((len(factors[name].a) for name, _ in origin.sizes if name in factors), default=0):
                deltas[key] = jax.tree.map(lambda x: x.astype(jnp.float32), fused(origin, factors, rank, jnp))
                types[key] = delta_types(origin, 1, rank, self._mesh)
        specs = self._layer_specs[jax.tree.structure(layer)] + _specs(types)
        return self._on_devices(_run_layer, (layer, deltas), specs)(x, positions, real)

    def _on_devices(self, function: Callable[..., Array], part: object, specs: list) -> Callable[..., Array]:
        """`partial(function, part)`, which each device runs on its own slices of a copy of `part`."""
        leaves, structure = jax.tree.flatten(part)

        def run(leaves: list[Array], arrays: tuple[Array, ...]) -> Array:
            return function(jax.tree.unflatten(structure, leaves), *arrays)

        spread = jax.shard_map(
            run, mesh=self._mesh, in_specs=(specs, WHOLE), out_specs=WHOLE, check_vma=False
        )
        return lambda *arrays: (run if self._mesh.size == 1 else spread)(leaves, arrays)


def _run_layer(weights: tuple[Layer, Deltas], x: Residual, positions: Integers, real: Real) -> Residual:
    layer = adapted(*weights, jnp.zeros(len(x), jnp.int32))
    mixer = layer.mixer
    attend = partial(dense_attention, mixer.attention.spec, positions, real)
    return layer.feed_forward(mixer(x, mixer.rope(positions.ravel()) if mixer.rope else None, attend))


def _scores(
    ends: Ends, x: Residual, targets: Int[Array, "tokens"], temperature: Array
) -> Float[Array, "tokens"]:
    def score(x: Residual, targets: Int[Array, "tokens"]) -> Float[Array, "tokens"]:
        logits = ends.logits(x) / temperature
        return jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)

    return in_pieces(score, _LOGITS_AT_ONCE, x, targets)


def _specs(part: object) -> list:
    return [leaf.sharding.spec for leaf in jax.tree.leaves(part)]


def _check_params(params: object, types: Params) -> None:
    """Unlike `update_weights`, this cannot look at values. Any float will do for another."""

    def described(tree: object) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path): (
                f"{'floats' if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype} of shape {x.shape}"
                if isinstance(x, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct))
                else f"a {type(x).__name__}"
            )
            for path, x in jax.tree.leaves_with_path(tree)
        }

    given, wanted = described(params), described(types)
    for name in wanted | given:
        if given.get(name) != wanted.get(name):
            raise ConfigError(
                f"params{name} holds {given.get(name, 'nothing')}, "
                f"where engine.params holds {wanted.get(name, 'nothing')}"
            )


def _matrix(name: str, value: ArrayLike, kinds: str) -> Array:
    """As a NumPy array if its values can be read here."""
    wanted = "a [batch, length] array of integers, with shorter rows padded"
    unreadable = isinstance(value, jax.core.Tracer) or (
        isinstance(value, jax.Array) and not value.is_fully_addressable
    )
    try:
        array = cast(Array, value if unreadable else np.asarray(value))
    except (ValueError, TypeError):
        raise request_check.refuse(name, value, wanted) from None
    if array.ndim != 2 or array.dtype.kind not in kinds:
        raise request_check.refuse(name, value, wanted)
    return array
