"""Opens a model, and puts an engine's parts together around it."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tpullm.base.arguments import config_check
from tpullm.base.forking import refuse_inherited_jax
from tpullm.base.resources import trim_heap, without_full_collections
from tpullm.config import EngineConfig
from tpullm.engine.auditor import Auditor
from tpullm.engine.core import Core
from tpullm.engine.model import DeviceMemory, LoadedModel, ModelSource
from tpullm.engine.recorder import Recorder
from tpullm.engine.router import ReplicaRouter
from tpullm.engine.trace import checked_path
from tpullm.errors import ConfigError
from tpullm.sched.policies import Policy, check_policy, drops_blocks, limits_under


@dataclass(frozen=True)
class OwnModule:
    """The model source behind `Engine.from_module`."""

    decoder: object
    checkpoint: object

    def load(self, config: EngineConfig) -> LoadedModel:
        if not isinstance(self.checkpoint, (str, os.PathLike, type(None))):
            raise config_check.refuse("checkpoint", self.checkpoint, "a folder that such an engine saved")
        from tpullm.engine.loading.checkpoint import load_module

        return _with_jax(partial(load_module, self.decoder, self.checkpoint, config))


def open_model(model: object, config: EngineConfig) -> LoadedModel:
    if isinstance(model, ModelSource):
        return model.load(config)
    if not isinstance(model, (str, os.PathLike)):
        raise config_check.refuse("model", model, "a hub id or a folder")
    with without_full_collections():
        from tpullm.engine.loading.checkpoint import load_model  # this imports JAX

        return _with_jax(partial(load_model, model, config))


def _with_jax(load: Callable[[], LoadedModel]) -> LoadedModel:
    refuse_inherited_jax("a new engine")
    model = replace(load(), device_memory=DeviceMemory())
    trim_heap()  # loading leaves much behind, and so may an earlier engine
    return model


def build_core(
    source: object,
    config: EngineConfig,
    policy: str | Policy,
    check_invariants: bool,
    record: bool | str | os.PathLike[str],
    clock: Callable[[], float] | None,
) -> Core:
    """Load the model, but first refuse any wrong argument, so that nobody waits for a download in vain."""
    check_policy(policy)
    config.refuse_steps_with("a policy that has drop_blocks", drops_blocks(policy))
    config_check.flag("check_invariants", check_invariants)
    if not isinstance(record, (bool, str, os.PathLike)):
        raise config_check.refuse("record", record, "True, False or the path of a file")
    path = checked_path(record) if record and record is not True else None
    if clock is not None and not callable(clock):
        raise config_check.refuse("clock", clock, "a function that returns seconds")

    model = open_model(source, config)
    if len(model.replicas) != config.data_parallel_size:
        raise ConfigError("this kind of model has no replicas; leave data_parallel_size out")
    limits = limits_under(policy, model.limits, config.deterministic)
    model = replace(model, limits=limits, others=tuple(replace(copy, limits=limits) for copy in model.others))
    core = Core(model, config, policy, (lambda: float(clock())) if clock else time.monotonic)
    if model.device_memory:  # only JAX's models have any
        core.guard.fork_obstacle = "it was built in the parent, and JAX's threads do not survive a fork"
    elif path:
        core.guard.fork_obstacle = f"it would write over the parent's trace in {path}"
    if model.others:
        router = ReplicaRouter(core.schedulers)
        core.choose_replica = router.choose
        core.observers.append(router)
    if record:
        core.observers.append(Recorder(model, config, core.resume, policy, path))
    if check_invariants:
        core.observers.append(Auditor(core))
    return core
