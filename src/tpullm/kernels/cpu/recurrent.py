"""The native kernel for a gated delta net."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax
import numpy as np

from tpullm.kernels.cpu.library import Library
from tpullm.kernels.recurrent import (
    DeltaParams,
    DeltaSpec,
    Outputs,
    Projected,
    Rates,
    Recurrence,
    States,
    Table,
)


@dataclass(frozen=True)
class NativeRecurrence(Recurrence):
    library: Library

    def empty_states(self, spec: DeltaSpec, slots: int) -> States:
        types: Iterable = spec.state_types(slots)
        return States(*(self.library.call("reserve", {}, {"cache": kind}, {})[0] for kind in types))

    def run(
        self,
        states: States,
        projected: Projected,
        rates: Rates,
        table: Table,
        params: DeltaParams,
        spec: DeltaSpec,
    ) -> tuple[Outputs, States]:
        shapes = {
            "out": (len(projected), spec.key_heads, spec.group, spec.value_dim),
            "new_tails": states.tails.shape,
            "new_memories": states.memories.shape,
        }
        out, *new = self.library.call(
            "delta_net",
            {**states._asdict(), "projected": projected, "rates": rates, "table": table, **params._asdict()},
            {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()},
            {"eps": spec.eps},
        )
        return out, States(*new)
