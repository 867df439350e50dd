"""What the machine needs for a real model: options that compile, a tour of features, and a quick shrinker."""

import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tpullm.errors import ConfigError
from tpullm.testing.job import ADAPTER_RANK, PLACEHOLDER
from tpullm.testing.scenario import Scenario, free_programs, paged_sites
from tpullm.testing.solo import Model
from tpullm.testing.strategies import DEVICE_FEATURES, Abilities
from tpullm.testing.toy import ToyModel

_COMPILED_OPTIONS: dict[str, list[Any]] = {
    "block_size": [4, 3, 2],
    "num_blocks": [10, 16],
    "max_num_seqs": [4, 2],
    "max_num_batched_tokens": [8, 5],
    "max_loras": [2, 1, 0],
    "max_lora_rank": [ADAPTER_RANK],
    "logprobs_mode": ["raw_logprobs", "processed_logprobs"],
    "kernels": ["auto", "xla"],
    "data_parallel_size": [1, 2],
    "tensor_parallel_size": [1, 2],
    "quantization": [None, "int8", None, "int4", "fp8"],
    "num_scheduler_steps": [1, 3],
}
_SPELLINGS = {
    "drafts": ("speculative_config", "draft"),
    "scheduling_policy": ("drop_blocks",),
    "kernels": ("on these kernels",),
}
"""Refusals speak of an option in these words, besides by its name."""


class Operation(NamedTuple):
    """A call to a method of `Scenario`."""

    method: str
    arguments: tuple[object, ...]
    keywords: Mapping[str, object]

    def run(self, scenario: Scenario) -> None:
        getattr(scenario, self.method)(*self.arguments, **self.keywords)


def shrink(
    new_scenario: Callable[[], Scenario], operations: Sequence[Operation], error: Exception
) -> Exception:
    """Leave out operations and keywords for as long as the same check fails, and return its last error.

    This takes a real model about a hundred runs, where Hypothesis would take thousands.
    """
    index, progressed = 0, False
    while index < len(operations):
        for simpler in _simpler(operations[index]):
            attempt = [*operations[:index], *simpler, *operations[index + 1 :]]
            failure = _failure(new_scenario(), attempt)
            if failure and _origin(failure) == _origin(error):
                operations, error, progressed = attempt, failure, True
                break
        else:
            index += 1
        if index == len(operations) and progressed:  # what had to stay may be free to go now
            index, progressed = 0, False
    return error


def _simpler(operation: Operation) -> Iterator[list[Operation]]:
    yield []
    for name in operation.keywords:
        if name != "seed" or "temperature" not in operation.keywords:  # a solo run needs the same draws
            keywords = {key: value for key, value in operation.keywords.items() if key != name}
            yield [operation._replace(keywords=keywords)]


def _failure(scenario: Scenario, operations: Sequence[Operation]) -> Exception | None:
    try:
        for operation in operations:
            operation.run(scenario)
    except Exception as error:
        return error
    return None


def _origin(error: Exception) -> tuple[type, str, int | None]:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), frame.filename, frame.lineno


def open_scenario(
    model: Model, drawn: Mapping[str, Any], fixed: Mapping[str, Any]
) -> tuple[Scenario, dict[str, Any]]:
    """Return a scenario and its options. A drawn option is left out if a refusal names it, last first."""
    taken = {*fixed, *(["drafts"] if "speculative_config" in fixed else [])}
    drawn = {name: value for name, value in drawn.items() if name not in taken}
    while True:
        try:
            return Scenario(model, **drawn, **fixed), {**drawn, **fixed}
        except ConfigError as error:
            named = [n for n in drawn if any(word in str(error) for word in (n, *_SPELLINGS.get(n, ())))]
            if not named:
                raise
            del drawn[named[-1]]


def device_setups(
    model: Model,
    count: int,
    rng: random.Random,
    draft_heads: Sequence[Mapping[str, object]],
    fixed: Mapping[str, Any],
) -> Iterator[dict[str, Any]]:
    """Yield options for `engine_machine`. Each option takes all its values before it takes one again."""
    choices = {"drafts": [*draft_heads, "model", None, None], **_COMPILED_OPTIONS}
    values = {name: _shuffled_rounds(rng, candidates) for name, candidates in choices.items()}
    for _ in range(count):
        free_programs()
        drawn = {name: value for name in choices if (value := next(values[name])) is not None}
        yield _accepted(model, drawn, fixed)
    free_programs()


def _accepted(model: Model, drawn: dict[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that an engine takes. That engine must not outlive this, or its programs would."""
    scenario, setup = open_scenario(model, drawn, fixed)
    # Activations in 8 bits magnify any change in the order of sums, and XLA's follows the batch.
    is_native = scenario.engine.kernels.startswith("native") and "with" not in scenario.engine.kernels
    if drawn.get("quantization") == "int8" and not is_native:
        _, setup = open_scenario(model, drawn | {"quantization": "fp8"}, fixed)
    return setup


def abilities_of(model: Model | None, options: Mapping[str, Any]) -> Abilities:
    if model is None:
        return Abilities()
    engine, is_toy = Scenario(model, **options).engine, isinstance(model, ToyModel)
    return Abilities(
        sites=tuple(paged_sites(engine)),
        text=engine.tokenizer is not None,
        images=engine.core.model.images is not None,
        adapters=bool(options.get("max_loras", is_toy)),
        on_device=not is_toy,
    )


def tour(abilities: Abilities) -> list[Operation]:
    """Make a scenario with every device feature in it. A few random examples often leave one out."""
    operations = []
    # A drawn bias is mostly too weak to change a token.
    for index, feature in enumerate([*DEVICE_FEATURES, {"logit_bias": {1: 9.0, 5: 9.0}, "seed": 3}]):
        fields = {"max_tokens": 6, "ignore_eos": True, **feature}
        if "seed" in feature:
            fields["temperature"] = 1.5
        if abilities.adapters and index % 4:
            fields["lora"] = index % 4
        prompt = [1, 3, 4, 5, 6, 0, 1, 3, 4, index % 2]
        operations.append(Operation("add", (prompt,), fields))
        if abilities.images and index in (0, 2):
            with_image = {**fields, "images": [(index, 2, 2)]}
            operations.append(Operation("add", ([PLACEHOLDER, *prompt],), with_image))
        if index == 3:
            operations += [Operation("drain", (), {}), Operation("update_weights", (1,), {})]
    return [*operations, Operation("drain", (), {})]


def _shuffled_rounds(rng: random.Random, values: Sequence[Any]) -> Iterator[Any]:
    while True:
        yield from rng.sample(values, len(values))
