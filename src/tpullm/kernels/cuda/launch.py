"""Launches a kernel from inside a program: as PTX on a card, and in the emulator on a CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax
from jaxtyping import Array

from tpullm.kernels.cuda import emulator
from tpullm.kernels.cuda.cards import Card
from tpullm.kernels.cuda.nvrtc import ptx_of
from tpullm.kernels.cuda.source import Constants, specialized

PTX_TARGET = "__gpu$xla.gpu.ptx"
"""XLA launches this as it does its own kernels, inside CUDA graphs too, so no host code is needed."""
WARP = 32
_INSTRUCTION_SETS = (75, 80, 89)
"""The capabilities at which csrc/instructions.h gains something."""


@dataclass(frozen=True)
class Launcher:
    card: Card
    emulated: bool = False

    def __call__(
        self,
        kernel: str,
        inputs: Mapping[str, Array | None],
        results: Mapping[str, jax.ShapeDtypeStruct],
        constants: Constants,
        *,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int = 0,
        blocks_per_sm: int = 1,
    ) -> Sequence[Array]:
        """Call csrc/`kernel`.cu with the inputs and then the results, in order.

        The constant HAS_X says whether the input "x" is given. A result "new_x" takes the memory of "x".
        The kernel keeps to few enough registers that `blocks_per_sm` thread blocks can run at once.
        """
        assert shared_bytes <= self.card.shared_bytes, "tiles are chosen to fit the card"
        capability = max(level for level in _INSTRUCTION_SETS if level <= self.card.capability)
        given = {f"HAS_{name.upper()}": array is not None for name, array in inputs.items()}
        sizes = {"THREADS": threads, "SHARED_BYTES": shared_bytes, "BLOCKS_PER_SM": blocks_per_sm}
        text = specialized(kernel, capability, {**constants, **given, **sizes})
        attributes: dict[str, object] = dict(zip(("grid_x", "grid_y", "grid_z"), (*grid, 1, 1), strict=False))
        attributes |= {"block_x": threads, "shared_mem_bytes": shared_bytes}
        if self.emulated:
            dtypes = [None if array is None else array.dtype for array in inputs.values()]
            library = emulator.library_of(text, kernel, dtypes, [result.dtype for result in results.values()])
            target = emulator.TARGET
            attributes |= {"library": library, "isolates": emulator.IS_SANITIZED}
        else:
            target = PTX_TARGET
            attributes |= {"name": kernel, "kernel_type": "ptx", "kernel_data": ptx_of(text, capability)}
            attributes |= {"block_y": 1, "block_z": 1}

        # A parameter must have some array, even if it is never read.
        stand_in = next(x for name, x in inputs.items() if x is not None and f"new_{name}" not in results)
        arrays = [stand_in if array is None else array for array in inputs.values()]
        names = list(results)
        aliases = {i: names.index(f"new_{name}") for i, name in enumerate(inputs) if f"new_{name}" in results}
        call = jax.ffi.ffi_call(target, list(results.values()), input_output_aliases=aliases)
        return call(*arrays, **attributes)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32")
