"""The losses. Each built-in one is a function of single tokens, which is given a few of them at a time."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.training.examples import Example

ByToken = Float[Array, "tokens"]
Distributions = Float[Array, "rows vocab"]
_NEVER = -1e30
"""The logit of a token that is not permitted. It is finite, because it is multiplied by a chance of zero."""


@dataclass(frozen=True)
class Scored:
    """Some weighted tokens, from any examples and in any order."""

    token_ids: Int[Array, "tokens"]
    logprobs: ByToken
    """Under the weights that are being trained."""
    _old_logprobs: ByToken | None
    _advantages: ByToken | None
    _rows: Int[Array, "tokens"]
    """Tokens that follow the same text share a row of logits."""
    _logits: Sequence[Distributions]
    """The student's, and then any teacher's."""

    @property
    def old_logprobs(self) -> ByToken:
        if self._old_logprobs is None:
            raise RequestError(
                "this loss needs logprobs in every example; sample with SamplingParams(logprobs=0)"
            )
        return self._old_logprobs

    @property
    def advantages(self) -> ByToken:
        if self._advantages is None:
            raise RequestError("this loss needs advantages in every example")
        return self._advantages

    @property
    def entropies(self) -> ByToken:
        return self.over_vocabulary(lambda student, *_: -(jnp.exp(student) * student).sum(axis=1))

    @property
    def teacher_logprobs(self) -> ByToken:
        _, teacher = self._with_teacher()
        return teacher[self._rows, self.token_ids]

    def over_vocabulary(
        self, function: Callable[..., Shaped[Array, "rows *each"]]
    ) -> Shaped[Array, "tokens *each"]:
        """Give each token its row of `function(student)`, or of `function(student, teacher)` with a teacher.

        The arguments are `[rows, vocab]` logprobs.
        """
        return function(*self._distributions())[self._rows]

    def _distributions(self) -> list[Distributions]:
        # Two heads may be padded to different sizes, past the tokens that they share.
        size = min(logits.shape[1] for logits in self._logits)
        return [jax.nn.log_softmax(jnp.maximum(logits[:, :size], _NEVER)) for logits in self._logits]

    def _with_teacher(self) -> list[Distributions]:
        if len(self._logits) < 2:
            raise RequestError("this loss needs teacher=, another engine")
        return self._distributions()


TokenLoss = Callable[[Scored], ByToken]


@dataclass(frozen=True)
class PerToken:
    """Makes a loss of a JAX function from `Scored` to each token's loss, which its weight then multiplies."""

    function: TokenLoss


class Batch(NamedTuple):
    """All the examples, padded with zeros, for a loss that looks at whole texts."""

    token_ids: Int[np.ndarray, "examples length"]
    weights: Float[np.ndarray, "examples length"]
    old_logprobs: Float[np.ndarray, "examples length"] | None
    advantages: Float[np.ndarray, "examples length"] | None

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        def field(name: str) -> np.ndarray | None:
            arrays = [getattr(example, name) for example in examples]
            return None if any(array is None for array in arrays) else stacked(arrays)

        ids, weights = stacked([x.token_ids for x in examples]), stacked([x.weights for x in examples])
        return cls(ids, weights, field("logprobs"), field("advantages"))


def stacked(arrays: Sequence[Shaped[np.ndarray, "_"]]) -> Shaped[np.ndarray, "examples length"]:
    length = max(map(len, arrays))
    return np.stack([np.pad(array, (0, length - len(array))) for array in arrays])


@dataclass(frozen=True)
class CrossEntropy:
    def __call__(self, tokens: Scored) -> ByToken:
        return -tokens.logprobs


@dataclass(frozen=True)
class ImportanceSampling:
    def __call__(self, tokens: Scored) -> ByToken:
        return -jnp.exp(tokens.logprobs - tokens.old_logprobs) * tokens.advantages


@dataclass(frozen=True)
class PPO:
    clip: float | tuple[float, float] = 0.2
    """How far the ratio may go from 1, or how far below and how far above."""

    def __post_init__(self) -> None:
        pair = self.clip if isinstance(self.clip, (tuple, list)) else (self.clip, self.clip)
        if len(pair) != 2:
            raise check.refuse("clip", self.clip, "a number, or a pair of numbers")
        object.__setattr__(self, "clip", tuple(check.number("clip", each, 0) for each in pair))

    def __call__(self, tokens: Scored) -> ByToken:
        below, above = np.asarray(self.clip).tolist()
        ratio = jnp.exp(tokens.logprobs - tokens.old_logprobs)
        clipped = jnp.clip(ratio, 1 - below, 1 + above)
        return -jnp.minimum(ratio * tokens.advantages, clipped * tokens.advantages)


@dataclass(frozen=True)
class KL:
    direction: str = "reverse"
    """The reverse is KL(student || teacher), which on-policy distillation uses."""
    top_k: int | None = None
    """If it is set, all but this many of the teacher's likeliest tokens count as one."""

    def __post_init__(self) -> None:
        check.choice("direction", self.direction, ["reverse", "forward"])
        if self.top_k is not None:
            check.integer("top_k", self.top_k, 1)

    def __call__(self, tokens: Scored) -> ByToken:
        student, teacher = tokens._with_teacher()
        if self.top_k and self.top_k < teacher.shape[1]:
            _, best = jax.lax.top_k(teacher, self.top_k)
            student, teacher = _best_and_rest(student, best), _best_and_rest(teacher, best)
        p, q = (student, teacher) if self.direction == "reverse" else (teacher, student)
        return (jnp.exp(p) * (p - q)).sum(axis=1)[tokens._rows]


def _best_and_rest(logprobs: Distributions, best: Int[Array, "rows k"]) -> Float[Array, "rows k+1"]:
    rows = jnp.arange(len(best))[:, None]
    rest = jax.nn.logsumexp(logprobs.at[rows, best].set(_NEVER), axis=1, keepdims=True)
    return jnp.concatenate([logprobs[rows, best], rest], axis=1)


_BY_NAME: Mapping[str, Callable[..., TokenLoss]] = {
    "cross_entropy": CrossEntropy,
    "importance_sampling": ImportanceSampling,
    "ppo": PPO,
    "kl": KL,
}


def token_loss(loss: object, options: Mapping[str, object]) -> TokenLoss | None:
    """Return the function of single tokens that `loss` stands for, or None if it looks at whole texts."""
    if isinstance(loss, str) and loss in _BY_NAME:
        known = ["temperature", "teacher", "entropies", *inspect.signature(_BY_NAME[loss]).parameters]
        check.names(f"the loss {loss!r}", options, known, {})
        return _BY_NAME[loss](**options)
    if not isinstance(loss, PerToken) and not callable(loss):
        raise check.refuse("loss", loss, f"a function, a PerToken or one of {', '.join(map(repr, _BY_NAME))}")
    check.names("a loss of your own", options, ["temperature", "teacher", "entropies"], {})
    return check.function("a PerToken's function", loss.function) if isinstance(loss, PerToken) else None
