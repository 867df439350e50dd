"""Runs a pass on the device: forward through the layers, through the head in pieces, and back."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Float32, Int

from tpullm.dense.choices import among
from tpullm.dense.forward import DenseForward, DenseStages
from tpullm.dense.trainable import Trainable
from tpullm.errors import RequestError
from tpullm.executor.programs import WHOLE
from tpullm.executor.weights import lent_sharding, placed
from tpullm.layers.decoder import Decoder, EncoderFeatures, Ends, Residual, Tokens
from tpullm.layers.lora import PartFactors
from tpullm.training.losses import ByToken, Distributions, Scored, TokenLoss
from tpullm.training.packing import Pass
from tpullm.training.pieces import Piece
from tpullm.training.weights import Tree, Weights

Places = Int[np.ndarray, "tokens"]


class Objective(NamedTuple):
    loss: TokenLoss
    temperature: float
    teacher: Trainable | None
    wants_entropies: bool


class PieceInputs(NamedTuple):
    piece: Piece
    logits_of_teacher: Distributions | None
    temperature: np.float32 | None
    """It is None for 1, which saves a pass over the logits."""


class PieceResult(NamedTuple):
    loss: Float[Array, ""]
    logprobs: ByToken
    entropies: ByToken | None


class Runner:
    """Each layer is a program of its own, which like layers share. So a deep model compiles no slower."""

    def __init__(self, trainable: Trainable, weights: Weights) -> None:
        self._trainable, self._weights = trainable, weights
        self._whole = lent_sharding(NamedSharding(trainable.mesh, WHOLE))
        static = ("loss", "wants_entropies")
        self._score = jax.jit(self._scored, static_argnames=static)
        self._score_and_pull_back = jax.jit(self._pulled_back, static_argnames=static, donate_argnums=0)

    def run(
        self,
        batch: Pass,
        pieces: Iterable[tuple[Piece, Places]],
        objective: Objective,
        *,
        differentiates: bool,
        recomputes: bool,
    ) -> tuple[list[tuple[PieceResult, Places]], Tree | None]:
        """Return what each piece gave, and the gradient of the sum of their losses.

        Each piece is waited for. The host would otherwise run ahead, and hold the logits of many.
        """
        weights, stages = self._weights, self._weights.stages
        logits_of_teacher = self._teacher_on(batch, objective.teacher)
        forward = _forward(self._trainable, stages, batch, recomputes=recomputes, follows_routes=True)
        of_ends = {key: weights.values[key] for key in weights.keys_of_ends}
        frozen, results = weights.frozen_ends, []
        temperature = None if objective.temperature == 1 else np.float32(objective.temperature)
        static = {"loss": objective.loss, "wants_entropies": objective.wants_entropies}

        if not differentiates:
            hidden = forward(*weights.model(weights.values))
            for piece, places in pieces:
                inputs = PieceInputs(piece, logits_of_teacher(piece), temperature)
                _, result = self._score(of_ends, _rows(hidden, piece.columns), frozen, inputs, **static)
                results.append((jax.block_until_ready(result), places))
            return results, None

        hidden, pull_back = jax.vjp(lambda values: forward(*weights.model(values)), weights.values)
        by_hidden, by_ends = jnp.zeros_like(hidden), jax.tree.map(jnp.zeros_like, of_ends)
        for piece, places in pieces:
            inputs = PieceInputs(piece, logits_of_teacher(piece), temperature)
            by_ends, by_rows, result = self._score_and_pull_back(
                by_ends, of_ends, _rows(hidden, piece.columns), frozen, inputs, **static
            )
            by_hidden = _with_rows_added(by_hidden, piece.columns, by_rows)
            results.append((jax.block_until_ready(result), places))
        (gradient,) = pull_back(by_hidden)
        gradient |= added({key: gradient[key] for key in by_ends}, by_ends)
        return results, jax.tree.map(like, gradient, weights.values)

    def _teacher_on(self, batch: Pass, teacher: Trainable | None) -> Callable[[Piece], Distributions | None]:
        if teacher is None:
            return lambda _: None
        model, stages = teacher.frozen_model, teacher.frozen_stages
        forward = _forward(teacher, stages, batch, recomputes=False, follows_routes=False)
        hidden = forward(model, [{}] * (len(model.layers) + 1))

        def logits(piece: Piece) -> Distributions:
            inputs = (_rows(hidden, piece.columns),)
            return placed(
                stages.ends(type(model.ends).logits, model.ends, {}, inputs, piece.num_rows), self._whole
            )

        return logits

    def _scored(
        self,
        of_ends: Tree,
        rows: Residual,
        frozen: Ends | None,
        inputs: PieceInputs,
        *,
        loss: TokenLoss,
        wants_entropies: bool,
    ) -> tuple[Float[Array, ""], PieceResult]:
        ends, factors = self._weights.ends(of_ends, frozen)
        score = partial(_score, loss=loss, wants_entropies=wants_entropies)
        result = self._weights.stages.on_devices(score, ends, factors, (rows, inputs), inputs.piece.num_rows)
        return result.loss, result

    def _pulled_back(
        self, total: Tree, *arguments: object, loss: TokenLoss, wants_entropies: bool
    ) -> tuple[Tree, Residual, PieceResult]:
        """A piece's loss needs no other piece, so its gradient is taken at once and no logits are kept."""
        score = partial(self._scored, loss=loss, wants_entropies=wants_entropies)
        (by_ends, by_rows), result = jax.grad(score, (0, 1), has_aux=True)(*arguments)
        return jax.tree.map(jnp.add, total, by_ends), by_rows, result


def added(total: Tree, more: Tree) -> Tree:
    """Return the sum, in the memory of `total`."""
    return jax.tree.map(_add, total, more)


def like(array: Array, model: Array) -> Array:
    """Place an array as another is, so that the programs that take it are not compiled again."""
    return placed(array, model.sharding if model.committed else None)


def _score(
    ends: Ends, rows: Residual, inputs: PieceInputs, *, loss: TokenLoss, wants_entropies: bool
) -> PieceResult:
    piece, of_teacher, temperature = jax.tree.map(jnp.asarray, inputs)
    all_logits = [ends.logits(rows)] if of_teacher is None else [ends.logits(rows), of_teacher]
    all_logits = [among(piece.permitted, x if temperature is None else x / temperature) for x in all_logits]
    logprobs = ends.embedding.rows.backend.token_logprobs(all_logits[0], piece.rows, piece.token_ids)
    tokens = Scored(piece.token_ids, logprobs, piece.old_logprobs, piece.advantages, piece.rows, all_logits)
    if jnp.shape(losses := loss(tokens)) != logprobs.shape:
        raise RequestError(
            f"a PerToken's function must return a loss for each token, of shape {logprobs.shape}, and "
            f"returned shape {jnp.shape(losses)}"
        )
    total = jnp.where(piece.weights == 0, 0, piece.weights * losses).sum()
    return PieceResult(total, logprobs, tokens.entropies if wants_entropies else None)


def _forward(
    trainable: Trainable, stages: DenseStages, batch: Pass, *, recomputes: bool, follows_routes: bool
) -> Callable[[Decoder, list[PartFactors]], Residual]:
    """Return the function from a model and its adapter to the final hidden state of each token."""
    texts, routes = batch.texts(is_recurrent=stages.is_recurrent), None
    if follows_routes and stages.routed[0]:
        routes = batch.routes.reshape(batch.size, *stages.routed)
    arrays = batch.token_ids, texts.positions.ravel(), np.arange(batch.size, dtype=np.int32)
    (token_ids, positions, indices), texts = jax.device_put((arrays, texts))  # once, and not for each layer
    tokens = Tokens(token_ids, positions, indices, _features(trainable, batch))

    def forward(model: Decoder, factors: list[PartFactors]) -> Residual:
        return model(tokens, DenseForward(stages, texts, factors, routes=routes, recomputes=recomputes))

    return forward


def _features(trainable: Trainable, batch: Pass) -> EncoderFeatures | None:
    """Run the engine's own tower on a pass's pictures. No gradient reaches it."""
    if not (spans := list(batch.spans())):
        return None
    inputs = {span.input.key: span.input for span, _ in spans}
    encode = trainable.executor.encode
    encoded = {key: encode(x.data) if x.is_picture else x.data[None] for key, x in inputs.items()}
    width, mask = trainable.shapes.hidden_size, np.zeros(batch.size, bool)
    levels = np.zeros((max(map(len, encoded.values())), batch.size, width), np.float32)
    for span, columns in spans:
        if (features := encoded[span.input.key]).shape[1:] != (len(columns), width):
            raise RequestError("an example's picture or embeddings were laid out for another model")
        mask[columns], levels[: len(features), columns] = True, features
    return EncoderFeatures(mask, levels[0], list(levels[1:]))


@jax.jit
def _rows(hidden: Residual, columns: Int[Array, "rows"]) -> Float32[Array, "rows hidden"]:
    return hidden[columns]


@partial(jax.jit, donate_argnums=0)
def _with_rows_added(
    total: Residual, columns: Int[Array, "rows"], rows: Float32[Array, "rows hidden"]
) -> Residual:
    return total.at[columns].add(rows)


_add = jax.jit(jnp.add, donate_argnums=0)
