"""Solo runs, and the loaded models that the harness's many engines share."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, cast

from tpullm.config import EngineConfig
from tpullm.engine.engine import Engine
from tpullm.engine.loading import open_model
from tpullm.engine.model import LoadedModel, ModelSource
from tpullm.outputs import RequestOutput
from tpullm.sched.policies import drops_blocks
from tpullm.testing.job import Job, changed_weights
from tpullm.testing.toy import ToyModel

Model = str | os.PathLike[str] | ModelSource

_SHARED_OPTIONS = (
    "max_model_len",
    "dtype",
    "revision",
    "tokenizer",
    "hf_overrides",
    "skip_tokenizer_init",
    "language_model_only",
    "load_format",
    "quantization",
    "kv_cache_dtype",
    "kernels",
    "seed",
    "max_loras",
    "max_lora_rank",
    "mm_processor_kwargs",
    "logprobs_mode",
    "deterministic",
)


def rounds_activations(options: Mapping[str, Any]) -> bool:
    """Tell whether an engine rounds values so coarsely that a change in their last bit can show."""
    return options.get("quantization") in ("int8", "int4") or options.get("kv_cache_dtype") == "fp8"


@dataclass(frozen=True)
class Solo:
    """Runs a request alone in a roomy engine, on one device, with no caching or drafts."""

    model: Model
    options: Mapping[str, Any] = field(hash=False)
    weights: int = 0

    @classmethod
    def beside(cls, model: Model, loaded: LoadedModel, options: Mapping[str, Any]) -> "Solo":
        """Match an engine with these options in all those that change what the model computes."""
        solo_options = {
            "max_num_seqs": 1,
            "block_size": options["max_model_len"],
            "enable_prefix_caching": False,
        }
        solo_options |= {name: options[name] for name in _SHARED_OPTIONS if name in options}
        if not isinstance(model, ToyModel) and not (loaded.images and loaded.images.bidirectional):
            solo_options["max_num_batched_tokens"] = 1  # so that each kind of pass compiles for one size
        if options.get("deterministic") or options.get("quantization") or rounds_activations(options):
            # These set the order of sums, and how weights are grouped to be quantized.
            solo_options |= {"block_size": options.get("block_size")}
            solo_options |= {"tensor_parallel_size": options.get("tensor_parallel_size", 1)}
        if drops_blocks(options.get("scheduling_policy")):  # it changes what a token sees
            solo_options |= {name: options.get(name) for name in ("scheduling_policy", "block_size")}
        return cls(model, solo_options)

    def engine(self) -> Engine:
        return Engine(Reused(self.model, self.weights, solo=True), **self.options)


@lru_cache(maxsize=4096)
def run_solo(solo: Solo, job: Job) -> RequestOutput:
    engine = solo.engine()
    job.submit(engine)
    while True:
        for output in engine.step():
            if output.finished:
                return output


@dataclass
class Reused:
    """Engines that differ only on the host share one loaded model, so that a real one compiles once."""

    model: Model
    weights: int = 0
    solo: bool = False
    """A solo run happens while the engine under test is live, so the two never share."""
    shared: "SharedModel" = field(init=False)

    def load(self, config: EngineConfig) -> LoadedModel:
        if config.speculation and not config.speculation.has_pool:
            config = replace(config, speculation=None)
        self.shared = _load_once(
            cast(Hashable, self.model), replace(config, enable_prefix_caching=True), self.solo
        )
        self.shared.reset(self.weights)
        return self.shared.model


class SharedModel:
    """A loaded model that can be put back as it was, so that no failure depends on an earlier engine."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self._stores = [replica.weights for replica in model.replicas if replica.weights]
        self._conformed: dict[int, list[object]] = {}

    @cached_property
    def _first_params(self) -> Any:
        return self._stores[0].params

    def params(self, weights: int) -> Any:
        """Make the weights with this number, for `update_weights`."""
        return changed_weights(self._first_params, weights)

    def reset(self, weights: int) -> None:
        for executor in self.model.all_executors:
            executor.reset_pool()
            if slots := getattr(executor, "adapters", None):  # only the real executor has slots
                slots.clear()
        if weights not in self._conformed:
            self._conformed[weights] = [store.conform(self.params(weights)) for store in self._stores]
        for store, conformed in zip(self._stores, self._conformed[weights], strict=True):
            store.install(conformed)


@lru_cache(maxsize=6)
def _load_once(model: Hashable, config: EngineConfig, solo: bool) -> SharedModel:
    return SharedModel(open_model(model, config))
