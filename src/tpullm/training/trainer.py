"""The trainer that users hold. Start with `Trainer.forward_backward`."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float32

from tpullm.base.arguments import config_check
from tpullm.base.arguments import request_check as check
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError, NonFiniteError, RequestError
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.memory import TRAINING, explaining_memory
from tpullm.executor.weights import are_finite
from tpullm.training import checks
from tpullm.training.examples import Example
from tpullm.training.losses import Batch, CrossEntropy, PerToken, stacked, token_loss
from tpullm.training.optimizer import Optimizer
from tpullm.training.packing import sorted_texts
from tpullm.training.passes import Objective, Runner, added, like
from tpullm.training.pieces import Present, pieces
from tpullm.training.room import Room, bytes_on_a_device, is_short
from tpullm.training.state import Path, State, read_state, write_state
from tpullm.training.weights import AdapterWeights, AllWeights, Tree, Weights

Loss = str | PerToken | Callable


@dataclass(frozen=True, eq=False)
class LossResult:
    loss: float
    """The sum over all examples."""
    logprobs: list[Float32[np.ndarray, "_"]]
    """An array for each example, of its length. It is 0 for the first token, and where a weight is 0."""
    entropies: list[Float32[np.ndarray, "_"]] | None
    """The same for the distribution that each token comes from, with `entropies=True`."""
    num_computed_tokens: int
    """How many tokens went through the model. Those that examples share count once in a pass."""


class Trainer:
    """Trains the adapter named `lora`, or all the weights, of an engine. See docs/trainer.md."""

    @on_own_mesh
    @explaining_memory(TRAINING)
    def __init__(
        self,
        engine: Engine,
        optimizer: optax.GradientTransformation,
        lora: str | None = None,
        rank: int | None = None,
        *,
        targets: str | Sequence[str] | None = None,
        seed: int = 0,
        max_tokens_per_pass: int | None = None,
    ) -> None:
        self._engine, self._trainable = engine, checks.trainable_of("engine", engine)
        if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
            raise config_check.refuse("optimizer", optimizer, "one of Optax's, such as optax.adam(1e-5)")
        self._most_tokens = math.inf
        if max_tokens_per_pass is not None:
            self._most_tokens = config_check.integer("max_tokens_per_pass", max_tokens_per_pass, 1)
        self._weights: Weights
        if lora is not None:
            self._weights = AdapterWeights(engine, self._trainable, lora, rank, targets, seed)
        elif rank is None and targets is None:
            self._weights = AllWeights(engine, self._trainable)
        else:
            raise ConfigError("rank and targets are an adapter's, so they need its name, such as lora='mine'")
        self._runner = Runner(self._trainable, self._weights)
        self._optimizer = Optimizer(optimizer, self._weights.values, engine.model.place)
        self._gradient: Tree | None = None
        self.num_steps = 0
        """How many times `optim_step` has changed the weights."""

    def forward_backward(
        self, examples: Iterable[Example], loss: Loss = "cross_entropy", **options: Any
    ) -> LossResult:
        """Compute a loss, and add its gradient to those since the last `optim_step`.

        Every loss takes the options `temperature`, `teacher` and `entropies`.
        """
        result, gradient = self._evaluate(examples, loss, differentiates=True, **options)
        assert gradient is not None
        if not all(are_finite(jax.tree.leaves(gradient))):
            raise NonFiniteError(
                f"the loss is {result.loss:g}, but its gradient is not finite, so it was not added"
            )
        self._gradient = gradient if self._gradient is None else added(gradient, self._gradient)
        return result

    def forward(
        self, examples: Iterable[Example], loss: Loss = "cross_entropy", **options: Any
    ) -> LossResult:
        """Compute a loss, with no gradient."""
        return self._evaluate(examples, loss, differentiates=False, **options)[0]

    @on_own_mesh
    @explaining_memory(TRAINING)
    def optim_step(self) -> None:
        """Update the weights by the gradient that has added up. The engine then samples from them."""
        self._check_ready()
        if self._gradient is None:
            raise RequestError("there is no gradient to step by; call forward_backward first")
        values = self._weights.values
        with self._pools_released([self._engine], is_short(self._trainable, 2 * bytes_on_a_device(values))):
            gradient, self._gradient = self._gradient, None
            values = jax.tree.map(like, self._optimizer.step(values, gradient), values)
            try:
                self._weights.install(values)
            except ConfigError as error:  # nothing else can be wrong with them
                raise NonFiniteError(
                    f"the optimizer's step was refused: {error}. The old weights stay, but its own state has "
                    "moved on; call load_state, or make a new Trainer"
                ) from None
        self.num_steps += 1

    @property
    def params(self) -> Tree:
        """What is trained, in float32: an adapter as `init_lora` makes it, or a tree like `engine.params`."""
        return jax.tree.map(lambda array: array, self._weights.values)

    @property
    def gradient(self) -> Tree | None:
        """A copy of the gradient that has added up, like `params`. It is None after a step."""
        return jax.tree.map(jnp.copy, self._gradient)

    def zero_grad(self) -> None:
        """Drop the gradient that has added up."""
        self._gradient = None

    @on_own_mesh
    def save_state(self, path: Path) -> None:
        """Save the weights, the optimizer's state, any gradient, and the engine's random stream."""
        write_state(path, self._state, self._engine.core.resume)

    @on_own_mesh
    @explaining_memory(TRAINING)
    def load_state(self, path: Path) -> None:
        """Go on from what a trainer that was made like this one saved."""
        state, resume = read_state(path, self._state)
        self._weights.install(state.weights)
        self._optimizer.state, self._gradient = jax.tree.map(jnp.copy, (state.optimizer, state.gradient))
        self.num_steps = state.num_steps
        self._engine.core.resume_stream(resume)

    def __repr__(self) -> str:
        count = sum(array.size for array in jax.tree.leaves(self._weights.values))
        return f"<Trainer of {count:,} weights, after {self.num_steps} steps>"

    @property
    def _state(self) -> State:
        return State(self._weights.values, self._optimizer.state, self._gradient, self.num_steps)

    def _check_ready(self) -> None:
        checks.trainable_of("engine", self._engine)
        self._engine.core.require_idle()
        self._weights.check_unchanged()

    @on_own_mesh
    @explaining_memory(TRAINING)
    def _evaluate(
        self,
        given: Iterable[Example],
        loss: Loss,
        *,
        differentiates: bool,
        temperature: float = 1.0,
        teacher: Engine | None = None,
        entropies: bool = False,
        **options: object,
    ) -> tuple[LossResult, Tree | None]:
        self._check_ready()
        function = token_loss(loss, options)
        examples = checks.checked_examples(given, self._trainable, self._weights.stages.routed)
        objective = Objective(
            function or CrossEntropy(),
            check.number("temperature", temperature, 0, above=True),
            checks.checked_teacher(teacher, self._engine, examples, loss),
            check.flag("entropies", entropies),
        )
        checks.check_old_logprobs(examples, loss, self._trainable)
        run = partial(self._run, objective=objective, engines=[self._engine, *([teacher] if teacher else [])])
        if function:
            return _finite(*run(examples, differentiates=differentiates))

        # A loss of whole texts has the gradient of a cross-entropy that is weighted by its slopes.
        assert callable(loss)
        result, _ = run(examples, differentiates=False)
        value, slopes = _value_and_slopes(loss, result, examples)
        result, _ = _finite(replace(result, loss=value), None)
        if not differentiates:
            return result, None
        if not np.isfinite(slopes).all():
            raise NonFiniteError(
                f"the loss is {value:g}, but its gradient is not finite, so it was not added"
            )
        weighted = [
            replace(x, weights=-row[: len(x.weights)]) for x, row in zip(examples, slopes, strict=True)
        ]
        return result, run(weighted, differentiates=True)[1]

    def _run(
        self,
        examples: Sequence[Example],
        *,
        objective: Objective,
        engines: Sequence[Engine],
        differentiates: bool,
    ) -> tuple[LossResult, Tree | None]:
        members, has = sorted_texts(examples, self._weights.stages.routed), Present.of(examples)
        room = Room.of(self._trainable, self._weights, objective.teacher, differentiates=differentiates)
        ends = np.cumsum([len(example.token_ids) for example in examples])
        logprobs, entropies = np.zeros((2, ends[-1]), np.float32)
        loss, num_tokens, total = 0.0, 0, None
        with self._pools_released(engines, room.is_short_for(members, self._most_tokens)):
            for batch, recomputes in room.passes(members, self._most_tokens):
                its_pieces = pieces(batch, has, self._trainable.shapes.vocab_size)
                results, gradient = self._runner.run(
                    batch, its_pieces, objective, differentiates=differentiates, recomputes=recomputes
                )
                if gradient is not None:
                    total = jax.block_until_ready(gradient if total is None else added(total, gradient))
                num_tokens += batch.num_tokens
                for result, places in jax.device_get(results):
                    loss += float(result.loss)
                    logprobs[places] = result.logprobs[: len(places)]
                    if result.entropies is not None:
                        entropies[places] = result.entropies[: len(places)]
        if differentiates and total is None:  # no token has a weight
            total = jax.tree.map(jnp.zeros_like, self._weights.values)
        all_entropies = np.split(entropies, ends[:-1]) if objective.wants_entropies else None
        return LossResult(loss, np.split(logprobs, ends[:-1]), all_entropies, num_tokens), total

    @staticmethod
    def _pools_released(engines: Sequence[Engine], is_needed: bool) -> AbstractContextManager[object]:
        with ExitStack() as stack:
            for engine in engines if is_needed else ():
                stack.enter_context(engine.released_pool())
            return stack.pop_all()


def _finite(result: LossResult, gradient: Tree | None) -> tuple[LossResult, Tree | None]:
    if not math.isfinite(result.loss):
        faulty = [i for i, logprobs in enumerate(result.logprobs) if not np.isfinite(logprobs).all()]
        cause = f", and example {faulty[0]} has a logprob that is not finite" if faulty else ""
        raise NonFiniteError(f"the loss is {result.loss}{cause}; no gradient was added")
    return result, gradient


def _value_and_slopes(
    loss: Callable, result: LossResult, examples: Sequence[Example]
) -> tuple[float, Float32[np.ndarray, "examples length"]]:
    """Return a loss of whole texts, and its gradient by each weighted token's logprob."""
    batch = Batch.of(examples)
    value, pull_back = jax.vjp(lambda logprobs: jnp.asarray(loss(logprobs, batch)), stacked(result.logprobs))
    if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
        raise RequestError(f"a loss must return one float, and returned {value.dtype} of shape {value.shape}")
    return float(value), np.where(batch.weights == 0, 0, pull_back(jnp.ones_like(value))[0])
