"""One long-lived toy engine under random load and faults: `python -m tpullm.testing.soak`."""

import argparse
import gc
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, get_args

from hypothesis import Phase, given, seed, settings

from tpullm.config import CacheGroup
from tpullm.testing.faults import FAULTS
from tpullm.testing.scenario import SMALL_TOY, Call, Place, Scenario
from tpullm.testing.solo import run_solo
from tpullm.testing.strategies import SETTINGS
from tpullm.testing.strategies import requests as request_strategy

_ALLOWED_GROWTH = 2000  # live objects; a leak of one a request passes this within 20,000 steps


@dataclass(frozen=True)
class SoakReport:
    steps: int
    operations: Counter[str]
    live_objects: list[int]
    """Python's allocated memory blocks after each tenth of the run, with the engine drained."""


def soak(steps: int, random_seed: int = 0, recurrent: bool = False) -> SoakReport:
    """Raises on a violation, a lost request, an output that differs from its solo run, or growing memory."""
    rng, requests = random.Random(random_seed), _requests(random_seed, min(1000, 20 + steps // 500))
    toy = replace(SMALL_TOY, groups=(CacheGroup(), CacheGroup(window=5)), snapshots=3 if recurrent else None)
    options = {"block_size": 3, "num_blocks": 24, "max_num_seqs": 4, "max_num_batched_tokens": 12}
    scenario = Scenario(toy, "mixed", scheduling_policy="priority", max_loras=2, record=False, **options)
    operations: Counter[str] = Counter()
    live_objects = []
    for tenth in range(1, 11):
        while scenario.engine.state().num_steps < steps * tenth // 10:
            operations[_operate(scenario, rng, requests)] += 1
        scenario.drain()
        run_solo.cache_clear()  # every fork adds to it
        gc.collect()
        live_objects.append(sys.getallocatedblocks())
    # The first half fills the harness's own caches.
    assert live_objects[-1] - live_objects[4] < _ALLOWED_GROWTH, f"memory grew: {live_objects}"
    return SoakReport(scenario.engine.state().num_steps, operations, live_objects)


def _operate(scenario: Scenario, rng: random.Random, requests: list[tuple[list[int], dict[str, Any]]]) -> str:
    live = scenario.live_ids()
    weights = {
        "add": 300 if len(live) < 6 else 0,
        "step": 100,
        "fork": 10 if len(live) < 6 else 0,
        "abort": 5,
        "fail": 25,
        "interrupt": 3,
        "intrude": 3,
        "reset": 1,
        "update_weights": 1,
    }
    (operation,) = rng.choices(list(weights), list(weights.values())) if live else ["add"]
    match operation:
        case "add":
            prompt, fields = rng.choice(requests)
            scenario.add(prompt, rng.choice([None, "a", "b"]), rng.randrange(3), **fields)
        case "step":
            scenario.step(rng.randint(1, 6))
        case "fork":
            scenario.fork(rng.choice(live), max_tokens=rng.randint(1, 4))
        case "abort":
            scenario.abort(rng.choice(live))
        case "fail":
            scenario.fail(rng.choice(FAULTS), rng.randrange(4))
        case "interrupt":
            scenario.interrupt(rng.randrange(3000))
        case "intrude":
            places: list[Place] = ["executor", "drafter", rng.randrange(3000)]
            scenario.intrude(rng.choice(get_args(Call)), rng.choice(places))
        case "reset":
            scenario.reset_prefix_cache()
        case "update_weights":
            scenario.update_weights(rng.randrange(3), keep_kv=rng.random() < 0.5)
    return operation


def _requests(random_seed: int, count: int) -> list[tuple[list[int], dict[str, Any]]]:
    drawn = []

    @seed(random_seed)
    @settings(max_examples=count, derandomize=False, phases=[Phase.generate], **SETTINGS)
    @given(request_strategy())
    def draw(request: tuple[list[int], dict[str, Any]]) -> None:
        drawn.append(request)

    draw()
    return drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recurrent", action="store_true", help="give the toy a recurrent state too")
    arguments, start = parser.parse_args(), time.process_time()
    report = soak(arguments.steps, arguments.seed, arguments.recurrent)
    seconds = time.process_time() - start
    print(f"{report.steps:,} steps in {seconds:.0f} s of CPU: no violation, no lost request")
    print("operations:", ", ".join(f"{count:,} {name}" for name, count in report.operations.most_common()))
    print("live objects after each tenth:", ", ".join(f"{count:,}" for count in report.live_objects))


if __name__ == "__main__":
    main()
