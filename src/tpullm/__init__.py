"""A synchronous inference engine for JAX that you can step through and assert on.

Importing this package does not import JAX.
"""

from tpullm.beams import Beam
from tpullm.engine import Engine, load_extra, register_model
from tpullm.errors import (
    CheckpointError,
    ConfigError,
    ExecutorError,
    InvariantViolation,
    LockstepError,
    PolicyError,
    RequestError,
    TpullmError,
    TraceError,
)
from tpullm.outputs import CompletionOutput, Logprob, RequestOutput, StepResult
from tpullm.params import SamplingParams, StructuredOutputsParams
from tpullm.sched.policies import Policy
from tpullm.scoring import Score
from tpullm.tpu_fit import compile_for_tpu

__all__ = [
    "Beam",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Engine",
    "ExecutorError",
    "InvariantViolation",
    "LockstepError",
    "Logprob",
    "Policy",
    "PolicyError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Score",
    "StepResult",
    "StructuredOutputsParams",
    "TpullmError",
    "TraceError",
    "compile_for_tpu",
    "load_extra",
    "register_model",
]
