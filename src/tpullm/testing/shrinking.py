"""Shortens a real model's failing scenario in about a hundred runs. Hypothesis would take thousands."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tpullm.testing.scenario import Scenario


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
    """Leave out operations and keywords for as long as the same check fails, and return its last error."""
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
