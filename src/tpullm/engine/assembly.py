"""Puts an engine's parts together."""

import os
import time
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from tpullm.base.arguments import config_check
from tpullm.config import EngineConfig, Speculation
from tpullm.engine.auditor import Auditor
from tpullm.engine.core import Core
from tpullm.engine.loading import open_model
from tpullm.engine.tracing.live_file import checked_path
from tpullm.engine.tracing.recorder import Recorder
from tpullm.engine.validation import RequestValidator
from tpullm.errors import ConfigError
from tpullm.sched.policies import check_policy, drops_blocks, limits_under
from tpullm.text.chat.call_formats import PARSERS


def assemble(given: Mapping[str, Any]) -> tuple[Core, RequestValidator, Recorder | None]:
    """`given` has the arguments of `Engine`. A wrong one is refused now, not after a long download."""
    speculative, policy = given["speculative_config"], given["scheduling_policy"]
    record, clock = given["record"], given["clock"]
    config = EngineConfig(
        speculation=None if speculative is None else Speculation.parse(speculative),
        **{field.name: given[field.name] for field in fields(EngineConfig) if field.name in given},
    )
    check_policy(policy)
    config.refuse_steps_with("a policy that has drop_blocks", drops_blocks(policy))
    config_check.choice("tool_call_parser", given["tool_call_parser"], PARSERS)
    audited = config_check.flag("check_invariants", given["check_invariants"])
    if not isinstance(record, (bool, str, os.PathLike)):
        raise config_check.refuse("record", record, "True, False or the path of a file")
    path = checked_path(record) if record and record is not True else None
    if clock is not None and not callable(clock):
        raise config_check.refuse("clock", clock, "a function that returns seconds")

    model = open_model(given["model"], config)
    if len(model.replicas) != config.data_parallel_size:
        raise ConfigError("this kind of model has no replicas; leave data_parallel_size out")
    limits = limits_under(policy, model.limits, config.deterministic)
    model = replace(model, limits=limits, others=tuple(replace(own, limits=limits) for own in model.others))
    core = Core(model, config, policy, (lambda: float(clock())) if clock else time.monotonic)
    if model.device_memory:  # only JAX's models have any
        core.turns.fork_obstacle = "it was built in the parent, and JAX's threads do not survive a fork"
    elif path:
        core.turns.fork_obstacle = f"it would write over the parent's trace in {path}"
    recorder = Recorder(model, config, core.resume, policy, path) if record else None
    if recorder:
        core.observers.append(recorder)
    if audited:
        core.observers.append(Auditor(core))
    return core, RequestValidator(model, config.max_logprobs, given["tool_call_parser"]), recorder
