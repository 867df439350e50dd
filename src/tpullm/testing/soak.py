"""One long-lived toy engine under random load and faults: `python -m tpullm.testing.soak`."""

import argparse
import gc
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

from hypothesis import Phase, given, seed, settings

from tpullm.compression import KVCompression
from tpullm.config import CacheGroup
from tpullm.testing.faults import FAULTS
from tpullm.testing.job import Restless
from tpullm.testing.scenario import SMALL_TOY, Call, Place, Scenario
from tpullm.testing.solo import run_solo
from tpullm.testing.strategies import SETTINGS, compressions
from tpullm.testing.strategies import requests as request_strategy

_ALLOWED_GROWTH = 2000  # live objects; a leak of one a request passes this within 20,000 steps
_OPTIONS: dict[str, Any] = {
    "block_size": 3,
    "num_blocks": 10,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 12,
    "max_loras": 2,
    "data_parallel_size": 2,
    "scheduling_policy": Restless(),
    "prefix_eviction": "lfu",
    "kv_offload_bytes": 800,
    "record": False,
}
_EVIDENCE = (
    "solo",
    "cache_hit",
    "offload: block",  # with a tier, this is what an eviction is
    "full tier",
    "load: block",
    "preempted: made_way",
    "preempted: kv_pool_full",
    "replica 0",
    "replica 1",
    "accepted drafts",
    "fork",
    "lora",
    "images",
)
"""`Scenario.checked` counts these. A run in which one never happens has not tested what it claims to."""

Arrival = tuple[list[int], dict[str, Any]]


@dataclass(frozen=True)
class SoakReport:
    steps: int
    operations: Counter[str]
    evidence: dict[str, int]
    """How often each thing happened that the run is meant to test."""
    live_objects: list[int]
    """Python's allocated memory blocks after each tenth of the run, with the engine drained."""


def soak(
    steps: int,
    random_seed: int = 0,
    recurrent: bool = False,
    window: bool = False,
    progress: Callable[[SoakReport], None] = lambda report: None,
) -> SoakReport:
    """Raise on a violation, a lost request, an output unlike its solo run, a leak or an untested feature.

    `progress` is given the report so far after each tenth. With a `window`, the engine refuses compression.
    """
    rng, requests = random.Random(random_seed), _requests(random_seed, min(1000, 20 + steps // 500))
    groups = (CacheGroup(), CacheGroup(window=5)) if window else SMALL_TOY.groups
    toy = replace(SMALL_TOY, groups=groups, snapshots=3 if recurrent else None)
    scenario = Scenario(toy, "mixed", **_OPTIONS | {"num_blocks": _OPTIONS["num_blocks"] * len(groups)})
    wanted = [*_EVIDENCE, *["offload: state", "load: state"] * recurrent]
    wanted += [] if window else ["dropped: compressed", "kv_compression"]
    operations: Counter[str] = Counter()
    live_objects = []
    for tenth in range(1, 11):
        while scenario.engine.state().num_steps < steps * tenth // 10:
            operations[_operate(scenario, rng, requests)] += 1
            scenario.checked["full tier"] += _has_full_tier(scenario)
        scenario.drain()
        run_solo.cache_clear()  # every fork adds to it
        gc.collect()
        live_objects.append(sys.getallocatedblocks())
        evidence = {name: scenario.checked[name] for name in wanted}
        progress(report := SoakReport(scenario.engine.state().num_steps, operations, evidence, live_objects))
    # The first half fills the harness's own caches.
    assert live_objects[-1] - live_objects[4] < _ALLOWED_GROWTH, f"memory grew: {live_objects}"
    assert all(evidence.values()), f"some things never happened in {report.steps:,} steps: {evidence}"
    return report


def _operate(scenario: Scenario, rng: random.Random, requests: list[Arrival]) -> str:
    live = scenario.live_ids()
    weights = {
        "add": 300 if len(live) < 8 else 0,
        "step": 100,
        "fork": 10 if len(live) < 8 else 0,
        "abort": 5,
        "fail": 25,
        "interrupt": 3,
        "intrude": 3,
        "reset": 1,
        "update_weights": 1,
        "release_pool": 1,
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
        case "release_pool":
            scenario.release_pool()
    return operation


def _has_full_tier(scenario: Scenario) -> bool:
    """Tell whether a replica's next offload of a block will push an older page off the host."""
    schedulers = scenario.engine.core.schedulers
    return any(s.caches.tier.num_bytes + s.limits.page_bytes[0] > s.limits.offload_bytes for s in schedulers)


def _requests(random_seed: int, count: int) -> list[Arrival]:
    """Draw requests. Each fifth one comes with a compressed twin, since few would have a method by chance."""
    drawn: list[Arrival] = []

    @seed(random_seed)
    @settings(max_examples=count, derandomize=False, phases=[Phase.generate], **SETTINGS)
    @given(request_strategy(), compressions())
    def draw(request: Arrival, method: KVCompression) -> None:
        if len(drawn) % 6 == 0:
            drawn.append((request[0], {"kv_compression": method, "max_tokens": 10, "ignore_eos": True}))
        drawn.append(request)

    draw()
    return drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recurrent", action="store_true", help="give the toy a recurrent state too")
    parser.add_argument("--window", action="store_true", help="give it a window, in place of compression")
    arguments, start = parser.parse_args(), time.process_time()

    def show(report: SoakReport) -> None:
        seconds, num_objects = time.process_time() - start, report.live_objects[-1]
        print(f"{report.steps:,} steps in {seconds:.0f} s of CPU, {num_objects:,} live objects", flush=True)

    report = soak(arguments.steps, arguments.seed, arguments.recurrent, arguments.window, show)
    print("no violation, no lost request")
    for title, counts in (("operations", report.operations.most_common()), ("seen", report.evidence.items())):
        print(f"{title}:", *(f"{count:>11,} {name}" for name, count in counts), sep="\n")


if __name__ == "__main__":
    main()
