"""A synchronous inference engine for JAX that you can step through and assert on.

Importing this package does not import JAX.
"""

from importlib import import_module as _import_module

from tpullm.base import vllm_names as _vllm_names
from tpullm.batch.executor import DraftContext, Drafter
from tpullm.batch.plan import Event, Row, StepPlan
from tpullm.engine.drivers.beams import Beam
from tpullm.engine.drivers.pooling import PoolingOutput
from tpullm.engine.drivers.scoring import Score
from tpullm.engine.engine import Engine, load_extra, register_model
from tpullm.engine.routing import ReplicaView
from tpullm.errors import (
    CheckpointError,
    ConfigError,
    ExecutorError,
    InvariantViolation,
    LockstepError,
    NonFiniteError,
    OutOfMemoryError,
    PolicyError,
    PromptTooLongError,
    RequestError,
    TpullmError,
    TraceError,
)
from tpullm.outputs import CompletionOutput, Logprob, RequestOutput, StepResult
from tpullm.params import Edit, SamplingParams, StructuredOutputsParams
from tpullm.sched.eviction import BlockView
from tpullm.sched.policies import Policy
from tpullm.sched.state import EngineState, RequestView
from tpullm.text.conversation import Conversation
from tpullm.tools.compile.fit import compile_for_gpu, compile_for_tpu
from tpullm.tools.openai_api.client import openai_client

__version__ = "0.1.0"

LLM = Engine
"""vLLM's name for it."""

__all__ = [
    "LLM",
    "Beam",
    "BlockView",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Conversation",
    "DraftContext",
    "Drafter",
    "Edit",
    "Engine",
    "EngineState",
    "Event",
    "ExecutorError",
    "InvariantViolation",
    "LockstepError",
    "Logprob",
    "NonFiniteError",
    "OutOfMemoryError",
    "Policy",
    "PolicyError",
    "PoolingOutput",
    "PromptTooLongError",
    "ReplicaView",
    "RequestError",
    "RequestOutput",
    "RequestView",
    "Row",
    "SamplingParams",
    "Score",
    "StepPlan",
    "StepResult",
    "StructuredOutputsParams",
    "TpullmError",
    "TraceError",
    "compile_for_gpu",
    "compile_for_tpu",
    "load_extra",
    "openai_client",
    "register_model",
]


def __getattr__(name: str) -> object:
    if name in ("bench", "testing", "training", "viz"):
        return _import_module(f"{__name__}.{name}")
    if name in _vllm_names.IMPORTS:  # `from ... import` would drop an AttributeError's message
        raise ImportError(f"tpullm has no {name}: {_vllm_names.IMPORTS[name]}")
    raise AttributeError(f"module 'tpullm' has no attribute {name!r}")
