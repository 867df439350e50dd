"""What the engine needs from a model, real or simulated."""

import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tpullm.base.resources import trim_heap
from tpullm.batch.executor import DraftCosts, Executor, HeadDrafter, Instruments, PoolOwner
from tpullm.batch.inputs import Adapter
from tpullm.batch.interventions import TracedFunction
from tpullm.batch.media import ImageProcessor
from tpullm.config import EngineConfig, Limits, ModelShape, ModelVocabulary, Resume
from tpullm.engine.changes import Observer
from tpullm.params import SamplingParams
from tpullm.text.grammar.compiler import Compile
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.weights.pooling import Pooling

Path = str | os.PathLike[str]


class WeightStore(Protocol):
    """The weights that an executor runs on. Their form is its own business."""

    @property
    def params(self) -> Any: ...

    @property
    def model(self) -> Any: ...

    @property
    def score(self) -> Any:
        """A classifier's last matrix, on the host."""

    def conform(self, params: Any) -> Any:
        """Convert `params` to what `install` takes, or raise ConfigError. Nothing changes."""

    def install(self, params: Any) -> None:
        """Run on these weights. This can be repeated, wherever the first attempt stopped."""

    def read_adapter(self, source: Any) -> Adapter: ...

    def save(self, path: Path, resume: Resume, extra: object) -> None: ...

    def export(self, path: Path, adapter: Adapter | None) -> None: ...

    def export_adapter(self, path: Path, adapter: Adapter) -> None: ...


class SiteTracer(Protocol):
    """What can be captured and edited. A function that cannot be traced comes back with an `error`."""

    @property
    def sites(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of each site's value for one token."""

    def edit(self, site: str, function: Callable) -> TracedFunction: ...

    def transform(self, function: Callable) -> TracedFunction: ...


class DeviceMemory:
    """Marks a model that JAX runs. When the model is dropped, its memory goes back to the system."""

    def __init__(self) -> None:
        weakref.finalize(self, trim_heap)


@dataclass(frozen=True)
class Provenance:
    """Where a model came from, and how it was loaded. A simulated model has none of this."""

    name: str | None = None
    """The hub id or the path that the user gave."""
    commit: str | None = None
    hf_config: Mapping[str, object] = field(default_factory=dict)
    dtype: str | None = None
    devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class LoadedModel:
    executor: Executor
    limits: Limits
    vocabulary: ModelVocabulary
    tokenizer: Tokenizer | None = None
    compile_grammar: Compile | None = None
    default_params: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=None))
    draft: "LoadedModel | None" = None
    """A draft model, with a pool of the same blocks."""
    head: HeadDrafter | None = None
    draft_costs: DraftCosts = field(default_factory=DraftCosts)
    observers: tuple[Observer, ...] = ()
    shape: ModelShape = field(default_factory=lambda: ModelShape(0, 0))
    images: ImageProcessor | None = None
    weights: WeightStore | None = None
    resume: Resume = field(default_factory=Resume)
    instruments: Instruments = field(default_factory=Instruments)
    kernels: str = "none, since no model is run"
    site_tracer: SiteTracer | None = None
    fixed_programs: bool = False
    """Whether bits repeat only while all passes run the same programs, which rules out interventions."""
    pooling: Pooling = field(default_factory=Pooling)
    has_head: bool = True
    """False for a classifier, or an embedding model that was saved without one."""
    provenance: Provenance = field(default_factory=Provenance)
    others: tuple["LoadedModel", ...] = ()
    """With `data_parallel_size`, the same model with the same limits on each further set of devices."""
    device_memory: "DeviceMemory | None" = None
    """None for a simulated model. It is the last field, so that the others are freed before it."""

    @property
    def replicas(self) -> list["LoadedModel"]:
        return [self, *self.others]

    @property
    def weight_stores(self) -> list[WeightStore]:
        return [replica.weights for replica in self.replicas if replica.weights]

    @property
    def all_executors(self) -> list[PoolOwner]:
        return [executor for replica in self.replicas for executor in replica.executors]

    @property
    def executors(self) -> list[PoolOwner]:
        drafter = self.draft.executor if self.draft else self.head
        return [self.executor, drafter] if drafter else [self.executor]


@runtime_checkable
class ModelSource(Protocol):
    """Stands in for a hub id or a folder, as the simulator and replays do."""

    def load(self, config: EngineConfig) -> LoadedModel: ...
