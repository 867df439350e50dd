"""A Hypothesis state machine that adds, forks, steps, aborts, resets and breaks things, and then drains."""

from dataclasses import replace
from typing import Any, get_args

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tpullm.sched.policies import Dropping
from tpullm.testing.faults import FAULTS, Fault
from tpullm.testing.scenario import SMALL_TOY, Call, Place, Scenario
from tpullm.testing.solo import Model
from tpullm.testing.strategies import engine_configs, requests, sampling_fields, toy_models
from tpullm.testing.toy import ToyModel

_IDS = st.sampled_from("abcdef")
_LINES = st.builds(lambda hundreds, units: 100 * hundreds + units, st.integers(0, 12), st.integers(0, 99))
_PLACES = st.sampled_from(["executor", "drafter"]) | _LINES


def engine_machine(model: Model | None = None, **fixed: Any) -> type[RuleBasedStateMachine]:
    """A machine for `model`, or for toys. Options that `fixed` leaves out are drawn.

    A real model compiles once for each shape of engine, so fix `block_size`, `num_blocks`, `max_num_seqs`
    and `max_num_batched_tokens` for one. It must be float32 or deterministic, to match its solo runs.
    """

    is_toy = model is None
    arrivals = st.tuples(requests(is_toy), st.none() | _IDS, st.integers(0, 2))

    class EngineMachine(RuleBasedStateMachine):
        scenario: Scenario | None = None

        @initialize(
            toy=toy_models(),
            config=engine_configs(),
            drafts=st.none() | st.sampled_from(["mixed", "good", "bad", "ngram", "model"]),
            steps=st.sampled_from([1, 3, 8]) if is_toy else st.just(1),
            replicas=st.sampled_from([1, 1, 2, 3]) if is_toy else st.just(1),
            max_loras=st.integers(1, 2) if is_toy else st.none(),
            first=st.lists(arrivals, max_size=3),
        )
        def start(
            self,
            toy: ToyModel,
            config: dict[str, Any],
            drafts: str | None,
            steps: int,
            replicas: int,
            max_loras: int | None,
            first: list[tuple],
        ) -> None:
            if isinstance(fixed.get("scheduling_policy"), Dropping):
                toy, steps = SMALL_TOY, 1
            if fixed.get("num_scheduler_steps", 1) > 1:
                toy, drafts = replace(toy, snapshots=None), None
            elif fixed.get("drafts", drafts) is None and toy.snapshots is None and steps > 1:
                config = {**config, "num_scheduler_steps": steps}
            if replicas > 1:
                config = {**config, "data_parallel_size": replicas}
            if drafts == "model" and toy.groups[0].reach:
                toy = replace(toy, groups=SMALL_TOY.groups)
            source = model or toy
            self.scenario = Scenario(
                source, **{"drafts": drafts, **config, "max_loras": max_loras or 0, **fixed}
            )
            for request in first:
                self.add(request=request)

        @rule(request=arrivals)
        def add(self, request: tuple) -> None:
            (prompt, fields), request_id, priority = request
            if self.scenario and self.scenario.engine._core.model.fixed_programs:  # it refuses these
                fields = {name: value for name, value in fields.items() if name not in ("capture", "edit")}
            self._do("add", prompt, request_id, priority, **fields)

        @rule(count=st.integers(1, 8))
        def step(self, count: int) -> None:
            self._do("step", count)

        @rule(choice=st.integers(0, 7))
        def abort(self, choice: int) -> None:
            ids = [*(self.scenario.live_ids() if self.scenario else ()), "a"]
            self._do("abort", ids[choice % len(ids)])

        @rule(
            steps=st.integers(0, 2), reset=st.booleans(), choice=st.integers(0, 7), fields=sampling_fields()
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

        @rule(weights=st.integers(0, 2), steps=st.integers(1, 3), request=arrivals)
        def keep_kv(self, weights: int, steps: int, request: tuple) -> None:
            """Between two equal requests, of which the second must not be given the first's blocks."""
            self.add(request=request)
            self.step(count=steps)
            self._do("update_weights", weights, keep_kv=True)
            self.add(request=request)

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

        def _do(self, method: str, *args: object, **kwargs: object) -> None:
            # After a failure there is no scenario, so that draining cannot hide it behind another.
            scenario, self.scenario = self.scenario, None
            getattr(scenario, method)(*args, **kwargs)
            self.scenario = scenario

    return EngineMachine


def check_engine(
    model: Model | None = None, *, max_examples: int = 200, seeded: bool = True, **fixed: Any
) -> None:
    """Run the machine. A failure is raised with a note that holds the shortest script found to cause it."""
    options = settings(
        max_examples=max_examples,
        stateful_step_count=25,
        derandomize=seeded,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(engine_machine(model, **fixed), settings=options)
