"""What the engine needs from a model, real or simulated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from tpullm.config import EngineConfig, Limits
from tpullm.executor import Executor
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.params import GrammarKind, SamplingParams
from tpullm.sampling.grammar import Grammar


@dataclass(frozen=True)
class Vocabulary:
    size: int
    """The width of the logits."""
    num_tokens: int
    """Ids from here up are padding, and are never sampled."""
    eos_token_ids: tuple[int, ...]
    """The main one first."""


@dataclass(frozen=True)
class LoadedModel:
    executor: Executor
    limits: Limits
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None = None
    compile_grammar: Callable[[GrammarKind, str], Grammar] | None = None
    default_params: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=None))
    draft: "LoadedModel | None" = None
    """A draft model, with a pool of the same blocks."""

    @property
    def executors(self) -> list[Executor]:
        return [self.executor, *(self.draft.executors if self.draft else [])]


@runtime_checkable
class ModelSource(Protocol):
    """Stands in for a hub id or a folder, as the simulator and replays do."""

    def load(self, config: EngineConfig) -> LoadedModel: ...
