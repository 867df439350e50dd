"""`engine.model`: the modules that inference runs, with dense attention in place of the paged kind."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import keystr
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from tpullm.base.arguments import config_check, is_array, request_check
from tpullm.base.forking import refuse_inherited_jax
from tpullm.batch.interventions import EXPERTS, PAIRWISE, edits_by_site, matching, reads_of
from tpullm.dense.choices import ChoiceArrays, among
from tpullm.dense.forward import DenseForward, DenseStages, for_gradients, require_own_attention
from tpullm.dense.tokens import Integers, Matrix, checked_batch, prepared, require_scorable, with_nan_in
from tpullm.errors import ConfigError, RequestError
from tpullm.executor.functions import call_edit
from tpullm.executor.memory import total_bytes
from tpullm.executor.programs import WHOLE
from tpullm.executor.weights import Params, ParamTree, lent_sharding, pinned, placed
from tpullm.kernels.backend import Backend
from tpullm.kernels.xla.dense import in_pieces
from tpullm.layers.context import SiteHooks
from tpullm.layers.decoder import Decoder, Ends, Residual, Tokens
from tpullm.layers.lora import PartFactors
from tpullm.layers.lora_targets import Lora, Targets
from tpullm.layers.sites import site_shapes

Tree = TypeVar("Tree")
AllFactors = list[PartFactors]

_LOGITS_CHUNK = 256


class Model:
    """Pure functions of an engine's model. It holds shapes alone, and every call is given its weights."""

    def __init__(self, model: Decoder, targets: Targets, mesh: Mesh, backend: Backend) -> None:
        self._backend, model = backend, for_gradients(model, backend, frozen=False)
        self._tree, self._targets = ParamTree(model), targets
        self._whole = lent_sharding(NamedSharding(mesh, WHOLE))
        self._vocab_size, self._max_length = model.vocab_size, model.max_length
        self._stages = DenseStages(model, mesh)
        self._program = jax.jit(self._logprobs)
        self.sites = [site for site in site_shapes(model) if not site.endswith(EXPERTS)]
        """The names of all that can be captured or edited, in the order in which it is computed."""

    def logprobs(
        self,
        params: Params,
        token_ids: ArrayLike,
        mask: ArrayLike,
        temperature: ArrayLike = 1.0,
        *,
        lora: Lora | None = None,
        choices: ChoiceArrays | None = None,
    ) -> Float[Array, "batch length-1"]:
        """Return the logprob of each token but the first, given those before it. It is differentiable.

        `mask` is 0 on padding and 1 on real tokens, or a number of its own for each text of a packed row.
        The result is 0 for padding and for each text's first token. `choices` come from `self.choices`.
        """
        ids, segments, factors = self._checked(params, token_ids, mask, lora, 2)
        require_scorable(segments)
        if not isinstance(temperature, jax.core.Tracer):
            value = np.asarray(temperature)[()] if is_array(temperature) else temperature
            temperature = request_check.number("temperature", value, 0, above=True)
        elif temperature.ndim:
            raise request_check.refuse("temperature", temperature, "one number")
        choices_fit = isinstance(choices, ChoiceArrays) and choices.permitted.shape == ids.shape
        if choices is not None and not choices_fit:
            wanted = f"from model.choices, for a mask of shape {ids.shape}"
            raise request_check.refuse("choices", choices, wanted)
        return self._program(params, factors, ids, segments, temperature, choices)

    def choices(self, rollouts: Sequence[object], mask: ArrayLike) -> ChoiceArrays:
        """Return what `logprobs` needs to score rollouts with the tokens and the experts that they had.

        Each is a completion or a conversation that was sampled with `record_choices=True`. They fill the
        texts of `mask` row by row, each with its prompt.
        """
        refuse_inherited_jax("engine.model")
        return ChoiceArrays.of(rollouts, mask, self._vocab_size, self._stages.routed)

    def apply(
        self,
        params: Params,
        token_ids: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        capture: str | Sequence[str] = (),
        edit: Mapping[str, Callable] | None = None,
        lora: Lora | None = None,
    ) -> tuple[Float[Array, "batch length vocab"], dict[str, Float[Array, "batch ..."]]]:
        """Return the logits, and the value of each site in `capture`. It is differentiable.

        An edit is `f(x)`, `f(x, positions)` or an `Edit`, and the model goes on with its result. A name may
        have `*`.
        """
        ids, segments, factors = self._checked(params, token_ids, mask, lora, 1)
        edit = request_check.functions("edit", {} if edit is None else edit)
        captures = matching("capture", request_check.texts("capture", capture), self.sites)
        functions = edits_by_site(edit, self.sites)
        model, (ids, texts, invalid) = self._tree.model(params), prepared(ids, segments)

        edits = {site: partial(_edited, site, f, texts.positions) for site, f in functions.items()}
        hooks = SiteHooks(edits, set(captures).union(*map(reads_of, functions.values())))
        ctx = DenseForward(self._stages, texts, factors, hooks=hooks, recomputes=self._is_short(ids.size))
        hidden = model(Tokens(ids.ravel(), texts.positions.ravel(), jnp.arange(ids.size)), ctx)
        logits = ctx.run_ends(type(model.ends).logits, model.ends, hidden).reshape(*ids.shape, -1)
        captured = {site: _by_row(site, ctx.hooks.captured[site], ids.shape) for site in captures}
        return with_nan_in(invalid, logits), {site: with_nan_in(invalid, x) for site, x in captured.items()}

    def unembed(
        self, params: Params, hidden: ArrayLike, *, lora: Lora | None = None
    ) -> Float[Array, "... vocab"]:
        """Apply the final norm and the LM head to any residual stream. This is the logit lens."""
        refuse_inherited_jax("engine.model")
        _check_params(params, self._tree.types)
        ends, x = self._tree.model(params).ends, jnp.asarray(hidden, jnp.float32)
        if x.shape[-1:] != (width := ends.embedding.rows.form.in_size,):
            raise RequestError(f"hidden has shape {x.shape}, and its last axis must be the model's {width}")
        logits = self._stages.ends(_unembedded, ends, self._factors(lora)[-1], (x.reshape(-1, width),))
        return logits.reshape(*x.shape[:-1], -1)

    def init_lora(self, rank: int, *, seed: int = 0, targets: str | Sequence[str] | None = None) -> Lora:
        """Make a float32 adapter that changes nothing yet. It adds `B @ A` to each matrix, with no scale.

        `targets` are the ends of matrices' names, such as "q_proj". The default is all the projections.
        """
        refuse_inherited_jax("engine.model")
        rank, seed = config_check.integer("rank", rank, 1), config_check.integer("seed", seed, 0)
        lora = self._targets.initial(rank, seed, targets)
        return jax.tree.map(lambda x: placed(x, self._whole), lora)

    def place(self, state: Tree) -> Tree:
        """Return an optimizer's first state with what it made afresh, such as Adam's count, on our devices.

        A jitted update returns the state there, so the first call and the later ones then share a program.
        """
        refuse_inherited_jax("engine.model")

        def place_if_loose(x: object) -> object:
            return placed(x, self._whole) if isinstance(x, jax.Array) and not x.committed else x

        return jax.tree.map(place_if_loose, state)

    def _checked(
        self, params: Params, token_ids: ArrayLike, mask: ArrayLike | None, lora: Lora | None, shortest: int
    ) -> tuple[Matrix, Matrix, AllFactors]:
        refuse_inherited_jax("engine.model")
        require_own_attention(self._backend)
        ids, segments = checked_batch(token_ids, mask, self._vocab_size)
        if not len(ids) or not shortest <= ids.shape[1] <= self._max_length:
            raise RequestError(
                f"token_ids has shape {ids.shape}, and needs a row or more of {shortest} to "
                f"{self._max_length} tokens"
            )
        _check_params(params, self._tree.types)
        return ids, segments, self._factors(lora)

    def _factors(self, lora: Lora | None) -> AllFactors:
        factors = {} if lora is None else self._targets.match(lora, config_check)
        return jax.tree.map(lambda x: pinned(x, self._whole), self._targets.by_part(factors))

    def _is_short(self, num_tokens: int) -> bool:
        """Say whether keeping a pass's products for its gradient would take over a quarter of the memory."""
        return num_tokens * self._stages.footprint.kept > total_bytes(self._stages.mesh.local_devices) / 4

    def _logprobs(
        self,
        params: Params,
        factors: AllFactors,
        ids: Integers,
        segments: Integers,
        temperature: Array,
        choices: ChoiceArrays | None,
    ) -> Float[Array, "batch length-1"]:
        model, (ids, texts, invalid) = self._tree.model(params), prepared(ids, segments)
        routes = None
        if choices is not None and choices.experts is not None:
            routes = choices.experts.reshape(ids.size, *self._stages.routed)
        ctx = DenseForward(self._stages, texts, factors, routes=routes, recomputes=self._is_short(ids.size))
        parents = texts.parents[:, 1:]
        previous = jnp.arange(len(ids))[:, None] * ids.shape[1] + parents.clip(0)
        hidden = model(Tokens(ids.ravel(), texts.positions.ravel(), previous.ravel()), ctx)
        permitted = [] if choices is None else [choices.permitted[:, 1:].ravel()]

        def score(hidden: Residual, targets: Int[Array, "tokens"], *permitted: Int[Array, "tokens"]) -> Array:
            bits = None if choices is None else choices.sets[permitted[0]]
            return ctx.run_ends(_scores, model.ends, hidden, targets, temperature, bits)

        scores = in_pieces(score, _LOGITS_CHUNK, hidden, ids[:, 1:].ravel(), *permitted)
        scores = jnp.where(parents >= 0, scores.reshape(len(ids), -1), 0)
        return with_nan_in(invalid | ~(temperature > 0), scores)


def _by_row(site: str, value: Array, shape: tuple[int, ...]) -> Float[Array, "batch ..."]:
    """Give a site's value the batch's two axes in place of one of tokens. A pairwise site has its own."""
    return value if site.endswith(PAIRWISE) else value.reshape(*shape, *value.shape[1:])


def _edited(
    site: str, function: Callable, positions: Integers, value: Array, captured: Mapping[str, Array]
) -> Array:
    x = _by_row(site, value, positions.shape)
    read = (_by_row(name, captured[name], positions.shape) for name in reads_of(function))
    return call_edit(f"the edit of {site}", function, x, positions, *read).reshape(value.shape)


def _unembedded(ends: Ends, x: Residual) -> Float[Array, "tokens vocab"]:
    return ends.logits(ends.final_norm(x))


def _scores(
    ends: Ends,
    hidden: Residual,
    targets: Int[Array, "tokens"],
    temperature: Array,
    permitted: UInt32[Array, "tokens words"] | None,
) -> Float[Array, "tokens"]:
    """Return each target's logprob among the permitted tokens."""
    logits = among(permitted, ends.logits(hidden) / temperature)
    return ends.embedding.rows.backend.token_logprobs(logits, jnp.arange(len(targets)), targets)


def _check_params(params: object, types: Params) -> None:
    """Unlike `update_weights`, this cannot look at values. Any float will do for another."""

    def described(x: object) -> str:
        if not isinstance(x, (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)):
            return f"a {type(x).__name__}"
        return f"{'floats' if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype} of shape {x.shape}"

    actual = {keystr(path): described(x) for path, x in jax.tree.leaves_with_path(params)}
    wanted = {keystr(path): described(x) for path, x in jax.tree.leaves_with_path(types)}
    for name in wanted | actual:
        if actual.get(name) != wanted.get(name):
            raise ConfigError(
                f"params{name} holds {actual.get(name, 'nothing')}, "
                f"where engine.params holds {wanted.get(name, 'nothing')}"
            )
