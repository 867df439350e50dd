"""The simulator, fault injection, replay and the Hypothesis harness. docs/testing.md shows their use."""

import importlib
from typing import TYPE_CHECKING

from tpullm.base.extras import needing_extra
from tpullm.config import CacheGroup
from tpullm.engine.trace import load_trace
from tpullm.testing.faults import FaultyModel, InjectedFault
from tpullm.testing.job import DropOddBlocks, Processor, Restless
from tpullm.testing.replay import replay
from tpullm.testing.scenario import Scenario
from tpullm.testing.toy import ToyModel, toy_engine

if TYPE_CHECKING:
    from tpullm.testing.attention import check_attention_backend as check_attention_backend
    from tpullm.testing.machine import check_engine as check_engine
    from tpullm.testing.machine import engine_machine as engine_machine
    from tpullm.testing.parity import check_parity as check_parity

__all__ = [
    "CacheGroup",
    "DropOddBlocks",
    "FaultyModel",
    "InjectedFault",
    "Processor",
    "Restless",
    "Scenario",
    "ToyModel",
    "load_trace",
    "replay",
    "toy_engine",
]

# These need Hypothesis or JAX, which the simulator does without.
_ON_DEMAND = {
    "check_attention_backend": "attention",
    "check_engine": "machine",
    "engine_machine": "machine",
    "check_parity": "parity",
}


def __getattr__(name: str) -> object:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needing_extra("testing", name):
        return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
