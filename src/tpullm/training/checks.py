"""Refuses, before anything runs, the engines and the examples that a trainer cannot use."""

from collections.abc import Sequence

import jax

from tpullm.base.arguments import config_check
from tpullm.base.arguments import request_check as check
from tpullm.base.forking import refuse_inherited_jax
from tpullm.batch.sampling import unpacked
from tpullm.dense.trainable import Trainable
from tpullm.engine.engine import Engine
from tpullm.engine.loading.live_weights import LiveWeights
from tpullm.errors import ConfigError, RequestError
from tpullm.training.examples import Example
from tpullm.training.losses import PerToken


def trainable_of(name: str, engine: object) -> Trainable:
    refuse_inherited_jax("a Trainer")
    if not isinstance(engine, Engine):
        raise config_check.refuse(name, engine, "an Engine")
    engine.core.require_not_closed()
    model = engine.core.model
    if not isinstance(model.weights, LiveWeights) or not model.has_head:
        raise ConfigError(f"training needs logits, and this {name} runs no model with an LM head")
    if jax.process_count() > 1:
        raise ConfigError(f"a Trainer works on one host, and this program runs on {jax.process_count()}")
    return model.weights.trainable


def checked_examples(given: object, trainable: Trainable, routed: tuple[int, int]) -> Sequence[Example]:
    examples = check.items("examples", given, "a list of Example")
    if not examples:
        raise RequestError("examples is empty")
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise check.refuse(f"examples[{index}]", example, "an Example")
        _check_readable(f"example {index}", example, trainable, "model")
        if choices := example.choices:
            if ((0, 0) if choices.experts is None else choices.experts.shape[1:]) != routed:
                raise RequestError(f"example {index} was routed by a model with other experts")
            any_set = next(iter(choices.permitted.values()), None)
            if any_set and len(unpacked(any_set)) != -(-trainable.shapes.vocab_size // 32):
                raise RequestError(f"example {index} was sampled by a model with another vocabulary")
    return examples


def checked_teacher(
    teacher: Engine | None, student: Engine, examples: Sequence[Example], loss: object
) -> Trainable | None:
    if teacher is None:
        if loss == "kl":
            raise RequestError("the loss 'kl' needs teacher=, another engine")
        return None
    if loss != "kl" and not isinstance(loss, PerToken):
        raise RequestError("only the loss 'kl' and a PerToken can use a teacher")
    trainable = trainable_of("teacher", teacher)
    if teacher.tokenizer and student.tokenizer:
        is_alike = teacher.tokenizer.fingerprint == student.tokenizer.fingerprint
    else:
        is_alike = trainable.shapes.vocab_size == trainable_of("engine", student).shapes.vocab_size
    if not is_alike:
        raise ConfigError(
            "the teacher has another vocabulary than the student, so their odds cannot be compared"
        )
    for index, example in enumerate(examples):
        _check_readable(f"example {index}", example, trainable, "teacher")
        if example.spans and type(teacher.core.model.images) is not type(student.core.model.images):
            raise RequestError(
                f"example {index} has a picture, which the teacher would lay out in another way"
            )
    return trainable


def check_old_logprobs(examples: Sequence[Example], loss: object, trainable: Trainable) -> None:
    """A ratio of two logprobs means something only if both are among the same tokens."""
    if loss not in ("importance_sampling", "ppo") or trainable.executor.sampler.scores_as_sampled:
        return
    if any(example.choices for example in examples):
        raise RequestError(
            "examples with recorded choices are scored among the tokens that were permitted, and this "
            "engine's logprobs are among all; build it with logprobs_mode='processed_logprobs'"
        )


def _check_readable(name: str, example: Example, trainable: Trainable, reader: str) -> None:
    model, ids = trainable.shapes, example.token_ids
    if len(ids) > model.max_length:
        raise RequestError(f"{name} has {len(ids)} tokens, and the {reader} reads at most {model.max_length}")
    if ids.max() >= model.vocab_size:
        raise RequestError(
            f"{name} has the token id {ids.max()}, and the {reader}'s end at {model.vocab_size - 1}"
        )
    if trainable.executor.encoder is None and any(span.input.is_picture for span in example.spans):
        raise RequestError(f"{name} has a picture, and the {reader} reads text only")
