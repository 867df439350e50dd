"""What the engine needs from a model, real or simulated."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from tpullm.arguments import config_check
from tpullm.config import EngineConfig, Limits, ModelVocabulary
from tpullm.executor import Executor
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.observer import Observer
from tpullm.params import GrammarKind, SamplingParams
from tpullm.sampling.grammar import Grammar


@dataclass(frozen=True)
class LoadedModel:
    executor: Executor
    limits: Limits
    vocabulary: ModelVocabulary
    tokenizer: Tokenizer | None = None
    compile_grammar: Callable[[GrammarKind, str], Grammar] | None = None
    default_params: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=None))
    draft: "LoadedModel | None" = None
    """A draft model, with a pool of the same blocks."""
    observers: tuple[Observer, ...] = ()

    @property
    def executors(self) -> list[Executor]:
        return [self.executor, *(self.draft.executors if self.draft else [])]


@runtime_checkable
class ModelSource(Protocol):
    """Stands in for a hub id or a folder, as the simulator and replays do."""

    def load(self, config: EngineConfig) -> LoadedModel: ...


def load(model: object, config: EngineConfig) -> LoadedModel:
    if isinstance(model, ModelSource):
        return model.load(config)
    if not isinstance(model, (str, os.PathLike)):
        raise config_check.refuse("model", model, "a hub id or a folder")
    from tpullm.loading import load_model  # this imports JAX, which the simulator does without

    return load_model(model, config)
