"""Immutable views of the scheduler, for users and their policies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import SupportsInt

from tpullm.base import display
from tpullm.base.display import BlockMap, Cells, Displayed, Owner, Panel, Share, Table
from tpullm.batch.plan import blocks_in
from tpullm.errors import TpullmError
from tpullm.params import SamplingParams
from tpullm.sched.request import Sample


@dataclass(frozen=True, slots=True)
class RequestView:
    """One sample of a request. A request with `n=3` has three."""

    id: str
    sample_index: int
    priority: int
    arrival: int
    """How many requests the engine took before this one."""
    num_prompt_tokens: int
    num_output_tokens: int
    num_computed_tokens: int
    block_ids: tuple[int, ...]
    params: SamplingParams = field(repr=False, compare=False)
    metadata: object = field(repr=False, compare=False)
    replica: int = field(default=0, repr=False)
    arrival_time: float = field(default=0.0, repr=False, compare=False)
    _tokens: tuple[tuple[int, ...], Sequence[int]] = field(default=((), ()), repr=False, compare=False)
    """The sample's own prompt and output, which only grows."""
    _cached: SupportsInt = field(default=0, repr=False, compare=False)

    @classmethod
    def of(cls, sample: Sample, cached: SupportsInt | None = None) -> "RequestView":
        request = sample.request
        return cls(
            request.id,
            sample.index,
            request.priority,
            request.arrival,
            len(sample.prompt_ids),
            len(sample.output_ids),
            sample.num_computed,
            blocks_in(sample.tables),
            request.spec.params,
            request.metadata,
            request.replica,
            request.arrival_time,
            (sample.prompt_ids, sample.output_ids),
            sample.num_hit_tokens if cached is None else cached,
        )

    @property
    def token_ids(self) -> tuple[int, ...]:
        """Its prompt and its output so far."""
        prompt, output = self._tokens
        return prompt + tuple(output[: self.num_output_tokens])

    @property
    def num_cached_tokens(self) -> int:
        """The hit that it was admitted with or, while it waits, the one that it would have now."""
        return int(self._cached)

    @property
    def request_id(self) -> str:
        """`id`, under the name that rows, events and outputs use."""
        return self.id

    @property
    def num_tokens(self) -> int:
        return self.num_prompt_tokens + self.num_output_tokens


@dataclass(frozen=True, slots=True)
class EngineState(Displayed):
    num_steps: int
    waiting: tuple[RequestView, ...]
    running: tuple[RequestView, ...]
    block_size: int
    num_blocks: int
    num_free_blocks: int
    """Blocks that nobody holds, cached ones included."""
    cached_block_ids: tuple[int, ...] = field(repr=False)
    """Blocks in the prefix cache, held or not."""
    replicas: tuple["EngineState", ...] = field(default=(), repr=False)
    """The state of each replica, if this is the sum of several. Block ids count within a replica."""
    num_offloaded_bytes: int = field(default=0, repr=False)
    """What the tier in the host's memory holds."""

    @classmethod
    def joined(cls, states: Sequence["EngineState"]) -> "EngineState":
        if len(states) == 1:
            return states[0]
        return cls(
            states[0].num_steps,
            tuple(view for state in states for view in state.waiting),
            tuple(view for state in states for view in state.running),
            states[0].block_size,
            sum(state.num_blocks for state in states),
            sum(state.num_free_blocks for state in states),
            tuple(block for state in states for block in state.cached_block_ids),
            tuple(states),
            sum(state.num_offloaded_bytes for state in states),
        )

    @property
    def num_cached_blocks(self) -> int:
        return len(self.cached_block_ids)

    def _panel(self) -> Panel:
        facts = [
            f"{len(self.running):,} running",
            f"{len(self.waiting):,} waiting",
            f"{display.counted(self.num_blocks, 'block')} of {display.counted(self.block_size, 'token')}",
        ]
        parts = [part for i, state in enumerate(self.replicas) for part in state._parts(f" of replica {i}")]
        title = f"State after {display.counted(self.num_steps, 'step')}"
        return Panel(title, facts, parts or self._parts(""))

    def _parts(self, whose: str) -> list[Table | BlockMap]:
        def progress(view: RequestView) -> Cells:
            counts = (view.num_prompt_tokens, view.num_output_tokens, view.num_computed_tokens)
            return (
                Owner(view.id, view.sample_index),
                *(f"{n:,}" for n in counts),
                Share(view.num_computed_tokens, 0, view.num_tokens),
                display.block_runs(view.block_ids),
            )

        def place(view: RequestView) -> Cells:
            counts = (view.num_prompt_tokens, view.num_output_tokens, view.priority)
            return Owner(view.id, view.sample_index), *(f"{n:,}" for n in counts)

        tables = {Owner(view.id, view.sample_index): view.block_ids for view in self.running}
        columns = ("request", "prompt", "output", "computed", "", "blocks")
        waiting_columns = ("request", "prompt", "output", "priority")
        blocks = display.block_map(tables, self.cached_block_ids, self.num_blocks)
        return [
            *display.table(f"Running{whose}", columns, self.running, progress),
            *display.table(f"Waiting{whose}", waiting_columns, self.waiting, place),
            replace(blocks, caption=f"Blocks{whose}"),
        ]


class PlanningState(EngineState):
    """The state that a policy is shown. It lists the queue and the cached blocks only if they are read."""

    def __init__(
        self,
        rest: EngineState,
        waiting: Iterable[Sample],
        view_of: Callable[[Sample], RequestView],
        cached: Mapping[int, object],
    ) -> None:
        for name in EngineState.__dataclass_fields__.keys() - {"waiting", "cached_block_ids"}:
            object.__setattr__(self, name, getattr(rest, name))
        vars(self).update(_queues=(waiting, cached), _num_cached=len(cached), view_of=view_of)

    view_of: Callable[[Sample], RequestView]

    @cached_property
    def waiting(self) -> tuple[RequestView, ...]:  # type: ignore[override]
        return tuple(map(self.view_of, self._unchanged_queues()[0]))

    @cached_property
    def cached_block_ids(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self._unchanged_queues()[1])

    @property
    def num_cached_blocks(self) -> int:
        return vars(self)["_num_cached"]

    def expire(self) -> None:
        """Note that the plan is made, after which the scheduler changes."""
        vars(self).update(_queues=None, view_of=None)

    def _unchanged_queues(self) -> tuple[Iterable[Sample], Iterable[int]]:
        if (queues := vars(self)["_queues"]) is None:
            raise TpullmError("a policy's `state` lists requests and blocks only while the policy is asked")
        return queues
