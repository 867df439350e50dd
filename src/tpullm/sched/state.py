"""Immutable views of the scheduler, for users and their policies."""

from dataclasses import dataclass, field

from tpullm.displayed import Displayed
from tpullm.params import SamplingParams
from tpullm.plan import blocks_in
from tpullm.request import Sample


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

    @classmethod
    def of(cls, sample: Sample) -> "RequestView":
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
            request.order.params,
            request.metadata,
        )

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

    @property
    def num_cached_blocks(self) -> int:
        return len(self.cached_block_ids)
