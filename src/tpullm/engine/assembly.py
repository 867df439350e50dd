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
from tpullm.engine.policies import Policies
from tpullm.engine.recorder import Recorder
from tpullm.engine.router import ReplicaRouter
from tpullm.engine.routing import ask_route, round_robin
from tpullm.engine.trace import checked_path
from tpullm.engine.transfers import with_host_tier
from tpullm.errors import ConfigError
from tpullm.sched.policies import limits_under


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
    policies: Policies,
    offload_bytes: int,
    check_invariants: bool,
    record: bool | str | os.PathLike[str],
    clock: Callable[[], float] | None,
) -> Core:
    """Load the model, but first refuse any wrong argument, so that nobody waits for a download in vain."""
    policies.check(config)
    offload_bytes = config_check.integer("kv_offload_bytes", offload_bytes, 0, 2**60)
    if offload_bytes and not config.enable_prefix_caching:
        raise ConfigError("kv_offload_bytes would do nothing with enable_prefix_caching=False")
    config_check.flag("check_invariants", check_invariants)
    if not isinstance(record, (bool, str, os.PathLike)):
        raise config_check.refuse("record", record, "True, False or the path of a file")
    path = checked_path(record) if record and record is not True else None
    if clock is not None and not callable(clock):
        raise config_check.refuse("clock", clock, "a function that returns seconds")

    model = open_model(source, config)
    if len(model.replicas) != config.data_parallel_size:
        raise ConfigError("this kind of model has no replicas; leave data_parallel_size out")
    limits = limits_under(policies.scheduling, model.limits, config.deterministic)
    limits = with_host_tier(limits, offload_bytes, model.executors)
    model = replace(model, limits=limits, others=tuple(replace(copy, limits=limits) for copy in model.others))
    core = Core(model, config, policies, (lambda: float(clock())) if clock else time.monotonic)
    if model.device_memory:  # only JAX's models have any
        core.guard.fork_obstacle = "it was built in the parent, and JAX's threads do not survive a fork"
    elif path:
        core.guard.fork_obstacle = f"it would write over the parent's trace in {path}"
    if not isinstance(policies.routing, str):
        core.choose_replica = partial(ask_route, policies.routing, core.schedulers)
    elif policies.routing == "round_robin":
        core.choose_replica = partial(round_robin, len(core.replicas))
    elif model.others:
        router = ReplicaRouter(core.schedulers)
        core.choose_replica = router.choose
        core.observers.append(router)
    if record:
        core.observers.append(Recorder(model, config, core.resume, policies, path))
    if check_invariants:
        core.observers.append(Auditor(core))
    return core
