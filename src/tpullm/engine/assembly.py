"""Puts an engine's parts together."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from tpullm.base.arguments import config_check
from tpullm.config import EngineConfig
from tpullm.engine.auditor import Auditor
from tpullm.engine.core import Core
from tpullm.engine.loading import open_model
from tpullm.engine.router import ReplicaRouter
from tpullm.engine.tracing.live_file import checked_path
from tpullm.engine.tracing.recorder import Recorder
from tpullm.errors import ConfigError
from tpullm.sched.policies import Policy, check_policy, drops_blocks, limits_under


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
