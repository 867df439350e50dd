"""Old names, until their callers use kernels/operands.py."""

from types import SimpleNamespace

from tpullm.kernels.operands import DeltaOutputs as Outputs
from tpullm.kernels.operands import DeltaParams, DeltaSpec, Projected, Rates, RecurrentState
from tpullm.kernels.operands import state_table as table_for
from tpullm.kernels.xla.recurrent import DeltaInputs as Operands
from tpullm.kernels.xla.recurrent import gated_norm as gated
from tpullm.kernels.xla.recurrent import on_every_head

__all__ = [
    "DeltaParams",
    "DeltaSpec",
    "Operands",
    "Outputs",
    "Projected",
    "Rates",
    "gated",
    "on_every_head",
    "table_for",
]
DeltaParams.taps, RecurrentState.memories, Operands.taken = (
    DeltaParams.conv_weight,
    RecurrentState.ssm_state,
    Operands.take,
)


class Recurrence:
    def __init__(self, backend):
        self.run, self.empty_states = backend.delta_net, backend.empty_state


class WithEmptyCache(SimpleNamespace):
    @classmethod
    def of(cls, backend):
        names = ("head_axis", "cache_type", "prepare", "attend")
        return cls(empty_cache=backend.empty_pages, **{n: getattr(backend.attention, n) for n in names})
