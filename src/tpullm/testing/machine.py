"""A Hypothesis state machine that adds, steps, aborts, resets and breaks things, and then drains."""

from typing import Any

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tpullm.testing.faults import FAULTS, Fault
from tpullm.testing.scenario import SMALL_TOY, Scenario
from tpullm.testing.solo import Model
from tpullm.testing.strategies import engine_configs, requests, toy_models

_IDS = st.sampled_from("abcdef")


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
            max_loras=st.integers(1, 2) if is_toy else st.none(),
            first=st.lists(arrivals, max_size=3),
        )
        def start(
            self,
            toy: Model,
            config: dict[str, Any],
            drafts: str | None,
            max_loras: int | None,
            first: list[tuple],
        ) -> None:
            source = model or (SMALL_TOY if drafts == "model" else toy)
            self.scenario = Scenario(
                source, **{"drafts": drafts, **config, "max_loras": max_loras or 0, **fixed}
            )
            for request in first:
                self.add(request=request)

        @rule(request=arrivals)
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

        @rule(hundreds=st.integers(0, 12), units=st.integers(0, 99))
        def interrupt(self, hundreds: int, units: int) -> None:
            self._do("interrupt", 100 * hundreds + units)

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
