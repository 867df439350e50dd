"""A Hypothesis state machine that adds, forks, steps, aborts, resets and breaks things, and then drains."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar, get_args

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tpullm.compression import KVCompression
from tpullm.testing.faults import FAULTS, Fault
from tpullm.testing.job import DropOddBlocks, Restless
from tpullm.testing.scenario import SMALL_TOY, Call, Place, Scenario, free_programs, has_too_many_programs
from tpullm.testing.setups import Operation, abilities_of, device_setups, open_scenario, shrink, tour
from tpullm.testing.solo import Model
from tpullm.testing.strategies import (
    SETTINGS,
    Abilities,
    compressions,
    engine_configs,
    prompts,
    requests,
    sampling_fields,
    toy_models,
)
from tpullm.testing.toy import ToyModel

T = TypeVar("T")
EXAMPLES_PER_SETUP = 25

_IDS = st.sampled_from("abcdef")
_LINES = st.builds(lambda hundreds, units: 100 * hundreds + units, st.integers(0, 12), st.integers(0, 99))
_PLACES = st.sampled_from(["executor", "drafter"]) | _LINES


def _for_model(strategy: Callable[[Abilities], st.SearchStrategy[T]]) -> st.SearchStrategy[T]:
    """Draw what the model of the running machine can take."""
    return st.runner().flatmap(lambda machine: strategy(machine.abilities))


_ARRIVALS = st.tuples(_for_model(requests), st.none() | _IDS, st.integers(0, 2))


def _is_toy(model: Model | None) -> bool:
    return model is None or isinstance(model, ToyModel)


def _options(is_toy: bool) -> st.SearchStrategy[dict[str, Any]]:
    """Draw the options that compile nothing. `start` turns two of them into a scheduling policy."""
    options: dict[str, st.SearchStrategy[Any]] = {
        "drafts": st.none() | st.sampled_from(["mixed", "good", "bad", "ngram", *["model"] * is_toy]),
        "drops_blocks": st.sampled_from([False, False, False, True]),
        "preempts": st.sampled_from([False, False, False, True]),
        "prefix_eviction": st.sampled_from(["lru", "lru", "lfu", Restless()]),
        "kv_offload_bytes": st.sampled_from([0, 300, 2**24]),
        "routing_policy": st.sampled_from(["prefix", "prefix", "round_robin", Restless()]),
    }
    if is_toy:
        options["num_scheduler_steps"] = st.sampled_from([1, 3, 8])
        options["data_parallel_size"] = st.sampled_from([1, 1, 2, 3])
        options["max_loras"] = st.integers(1, 2)
    return st.fixed_dictionaries(options)


class EngineMachine(RuleBasedStateMachine):
    """`engine_machine` makes a subclass for each model, which gives the class variables their values."""

    model: ClassVar[Model | None]
    fixed: ClassVar[dict[str, Any]]
    abilities: ClassVar[Abilities]
    checked: ClassVar[Counter[str]]
    latest: ClassVar[tuple[Callable[[], Scenario], list[Operation]]] = Scenario, []
    """This is how to open the latest example's scenario again, and what was done to it."""
    scenario: Scenario | None = None

    @initialize(
        toy=st.runner().flatmap(lambda self: toy_models() if self.model is None else st.just(SMALL_TOY)),
        config=engine_configs(),
        drawn=st.runner().flatmap(lambda self: _options(_is_toy(self.model))),
        first=st.lists(_ARRIVALS, max_size=3),
    )
    def start(self, toy: ToyModel, config: dict[str, Any], drawn: dict[str, Any], first: list) -> None:
        if not _is_toy(self.model) and has_too_many_programs():
            free_programs()
        config = config | drawn
        if config.pop("preempts"):
            config["scheduling_policy"] = Restless()
        if config.pop("drops_blocks"):
            config["scheduling_policy"] = DropOddBlocks()
        source = self.model or _suited(toy, config | self.fixed)
        self.scenario, opened_with = open_scenario(source, config, self.fixed)
        type(self).latest = partial(Scenario, source, **opened_with), []
        for request in first:
            self.add(request=request)

    @rule(request=_ARRIVALS)
    def add(self, request: tuple) -> None:
        (prompt, fields), request_id, priority = request
        self._do("add", prompt, request_id, priority, **fields)

    @rule(count=st.integers(1, 8))
    def step(self, count: int) -> None:
        self._do("step", count)

    @rule(choice=st.integers(0, 7))
    def abort(self, choice: int) -> None:
        ids = [*(self.scenario.live_ids() if self.scenario else ()), "a"]
        self._do("abort", ids[choice % len(ids)])

    @rule(
        steps=st.integers(0, 2),
        reset=st.booleans(),
        choice=st.integers(0, 7),
        fields=_for_model(sampling_fields),
    )
    def fork(self, steps: int, reset: bool, choice: int, fields: dict[str, Any]) -> None:
        """Steps come first, since few samples would otherwise be running."""
        if steps:
            self.step(count=steps)
        if reset:
            self.reset_prefix_cache()
        state = self.scenario.engine.state() if self.scenario else None
        if views := state and state.running + state.waiting:
            view = views[choice % len(views)]
            fields = {name: value for name, value in fields.items() if name not in ("steering", "edit")}
            self._do("fork", view.id, view.sample_index, **fields)

    @rule(weights=st.integers(0, 2), steps=st.integers(1, 3), request=_ARRIVALS)
    def keep_kv(self, weights: int, steps: int, request: tuple) -> None:
        """Update between two equal requests, of which the second must not get the first's blocks."""
        self.add(request=request)
        self.step(count=steps)
        self._do("update_weights", weights, keep_kv=True)
        self.add(request=request)

    @rule(prompt=prompts(), method=_for_model(compressions))
    def come_back(self, prompt: list[int], method: KVCompression) -> None:
        """Between two equal requests, others fill the pool, of which one is compressed."""
        fields = {"max_tokens": 6, "ignore_eos": True}
        self._do("add", [4, *prompt], **fields)
        self._do("drain")
        self._do("add", [5, *prompt], kv_compression=method, **fields)
        self._do("add", [6, *prompt], **fields)
        self._do("drain")
        self._do("add", [4, *prompt], **fields)

    @rule()
    def release_pool(self) -> None:
        self._do("release_pool")

    @rule()
    def reset_prefix_cache(self) -> None:
        self._do("reset_prefix_cache")

    @rule(weights=st.integers(0, 2), after_draining=st.booleans())
    def update_weights(self, weights: int, after_draining: bool) -> None:
        if after_draining:
            self._do("drain")
        self._do("update_weights", weights)

    @rule(fault=st.sampled_from(FAULTS), row=st.integers(0, 3))
    def fail(self, fault: Fault, row: int) -> None:
        self._do("fail", fault, row)

    @rule(line=_LINES)
    def interrupt(self, line: int) -> None:
        self._do("interrupt", line)

    @rule(call=st.sampled_from(get_args(Call)), at=_PLACES)
    def intrude(self, call: Call, at: Place) -> None:
        self._do("intrude", call, at)

    def teardown(self) -> None:
        if self.scenario:
            self._do("drain")
            self.checked.update(self.scenario.checked)

    def _do(self, method: str, *args: object, **kwargs: object) -> None:
        # After a failure there is no scenario, so that draining cannot hide it behind another.
        scenario, self.scenario = self.scenario, None
        assert scenario
        self.latest[1].append(operation := Operation(method, args, kwargs))
        operation.run(scenario)
        self.scenario = scenario


def engine_machine(model: Model | None = None, **fixed: Any) -> type[EngineMachine]:
    """Make a machine for `model` or for toys. It draws the options outside `fixed` that compile nothing.

    A real model compiles once for each shape of engine, so fix `block_size`, `num_blocks`, `max_num_seqs`
    and `max_num_batched_tokens` for one. It must be float32 or deterministic, to match its solo runs.
    """
    abilities = abilities_of(model, fixed)
    values = {"model": model, "fixed": fixed, "abilities": abilities, "checked": Counter[str]()}
    return type(EngineMachine.__name__, (EngineMachine,), values)


def _suited(toy: ToyModel, options: Mapping[str, Any]) -> ToyModel:
    """Give the toy full attention if it has a draft model, which needs every block of the first group."""
    if options.get("drafts") == "model" and toy.groups[0].lookback:
        return replace(toy, groups=SMALL_TOY.groups)
    return toy


def check_engine(
    model: Model | None = None,
    *,
    max_examples: int = 200,
    seeded: bool = True,
    draft_heads: Sequence[Mapping[str, object]] = (),
    **fixed: Any,
) -> Counter[str]:
    """Run the machine, and count by feature the requests that it judged.

    A failure is raised with a note that holds the shortest script found to cause it. For a real model, the
    options that compile are drawn once for every 25 examples. `draft_heads` are the `speculative_config`s
    of heads to draw among them.
    """
    if model is None or _is_toy(model):
        machine = engine_machine(model, **fixed)
        with _shrinking(machine):
            return _run(machine, max_examples, seeded, [Phase.generate, Phase.shrink])
    checked, count = Counter[str](), -(-max_examples // EXAMPLES_PER_SETUP)
    for setup in device_setups(model, count, random.Random(0 if seeded else None), draft_heads, fixed):
        counts = _check_setup(model, setup, max_examples // count, seeded)
        checked += counts + Counter({f"{name}={value!r}": counts["solo"] for name, value in setup.items()})
    return checked


def _check_setup(model: Model, setup: Mapping[str, Any], max_examples: int, seeded: bool) -> Counter[str]:
    new_scenario, operations = partial(Scenario, model, **setup), tour(abilities_of(model, setup))
    machine = engine_machine(model, **setup)
    machine.latest = new_scenario, operations
    with _shrinking(machine):
        return _play(new_scenario(), operations) + _run(machine, max_examples, seeded, [Phase.generate])


def _play(scenario: Scenario, operations: Sequence[Operation]) -> Counter[str]:
    for operation in operations:
        operation.run(scenario)
    return scenario.checked


@contextmanager
def _shrinking(machine: type[EngineMachine]) -> Iterator[None]:
    """Shorten a failure's script. Hypothesis may leave a toy's long, and is too slow for a real model's."""
    try:
        yield
    except Exception as error:
        new_scenario, operations = machine.latest
        raise shrink(new_scenario, operations, error) from None


def _run(
    machine: type[EngineMachine], max_examples: int, seeded: bool, phases: Sequence[Phase]
) -> Counter[str]:
    options = settings(
        max_examples=max_examples, derandomize=seeded, phases=phases, stateful_step_count=25, **SETTINGS
    )
    run_state_machine_as_test(machine, settings=options)
    return machine.checked
