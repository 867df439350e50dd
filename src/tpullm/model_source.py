"""What the engine needs from a model, real or simulated."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tpullm.adapters import Adapter
from tpullm.arguments import config_check
from tpullm.config import EngineConfig, Limits, ModelShape, ModelVocabulary, Resume
from tpullm.executor import Executor, Instruments
from tpullm.inputs.tokenizer import Tokenizer
from tpullm.media import ImageProcessor
from tpullm.observer import Observer
from tpullm.params import GrammarKind, SamplingParams
from tpullm.sampling.grammar import Grammar

Path = str | os.PathLike[str]


class Weights(Protocol):
    """The weights that an executor runs on. Their form is its own business."""

    @property
    def params(self) -> Any: ...

    @property
    def module(self) -> Any:
        """The weights in their model, for a Saver."""

    @property
    def model(self) -> Any:
        """`engine.model`."""

    def conform(self, params: Any) -> Any:
        """What `install` takes. Raises ConfigError, having changed nothing."""

    def install(self, params: Any) -> None:
        """It can be repeated, wherever the first attempt stopped."""

    def read_adapter(self, source: Any) -> Adapter: ...


class Saver(Protocol):
    def save(self, path: Path, model: Any, resume: Resume, extra: object) -> None: ...

    def export(self, path: Path, model: Any) -> None: ...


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
    shape: ModelShape = field(default_factory=lambda: ModelShape(0, 0))
    images: ImageProcessor | None = None
    weights: Weights | None = None
    saver: Saver | None = None
    resume: Resume = field(default_factory=Resume)
    instruments: Instruments = field(default_factory=Instruments)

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
