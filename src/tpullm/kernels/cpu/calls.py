"""The JAX primitive that calls the library. One native call runs a list of kernels, in turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, ArrayLike, Int32, UInt32

TARGET = "tpullm_kernel"
DTYPES = ("float32", "bfloat16", "int32", "uint32", "uint16", "uint8")
"""In the order of `Dtype` in csrc/call.h."""
ACTIVATION_NUMBERS = {
    None: 0,
    "silu": 1,
    "relu": 2,
    "relu2": 3,
    "gelu": 4,
    "gelu_new": 5,
    "gelu_pytorch_tanh": 5,
}
"""Those of `Activation` in csrc/jobs.h."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Addressed:
    """An array that a program is not given. A kernel finds it through an `address_table`."""

    table: UInt32[Array, "rows columns 4"]
    row: Int32[ArrayLike, ""]
    column: int = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})


class InBuffer(NamedTuple):
    """Buffers are numbered through a call's inputs and then its results."""

    buffer: int
    offset: int = 0
    """In bytes."""


class InTable(NamedTuple):
    """Where an `Addressed` is. Its table and its row are buffers."""

    table: int
    row: int
    column: int


class Operand(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    place: InBuffer | InTable


class Kernel(NamedTuple):
    name: str
    operands: tuple[Operand, ...]
    settings: tuple[tuple[str, float], ...]


class NativeCall(NamedTuple):
    kernels: tuple[Kernel, ...]
    results: tuple[jax.core.AbstractValue, ...]
    aliases: tuple[tuple[int, int], ...]
    """Each pair is an input, and the result that takes its memory."""


def call_kernel(
    name: str,
    inputs: Mapping[str, Array | Addressed],
    results: Mapping[str, jax.ShapeDtypeStruct],
    settings: Mapping[str, float],
) -> Sequence[Array]:
    """A result named "new_x" takes the memory of the input "x"."""
    buffers: list[ArrayLike] = []
    operands, aliases = [], []
    for key, array in inputs.items():
        if f"new_{key}" in results:
            aliases.append((len(buffers), list(results).index(f"new_{key}")))
        if isinstance(array, Addressed):
            place = InTable(len(buffers), len(buffers) + 1, array.column)
            operands.append(Operand(key, array.shape, array.dtype, place))
            buffers += [array.table, array.row]
        else:
            array_type = jax.typeof(array)
            operands.append(Operand(key, array_type.shape, array_type.dtype, InBuffer(len(buffers))))
            buffers.append(array)
    for number, (key, result) in enumerate(results.items(), len(buffers)):
        operands.append(Operand(key, result.shape, result.dtype, InBuffer(number)))
    kernel = Kernel(name, tuple(operands), tuple(settings.items()))
    types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results.values())
    return native_call_p.bind(*buffers, call=NativeCall((kernel,), types, tuple(aliases)))


def _attributes(kernels: Sequence[Kernel]) -> dict[str, object]:
    """Spell kernels as csrc/xla.cc reads them."""
    lines, places, values = list[str](), list[int](), list[float]()
    for kernel in kernels:
        lines += [kernel.name, " ".join(x.name for x in kernel.operands), " ".join(dict(kernel.settings))]
        values += dict(kernel.settings).values()
        places += [len(kernel.operands), len(kernel.settings)]
        for _, shape, dtype, place in kernel.operands:
            where = place if isinstance(place, InTable) else (place.buffer, -1, place.offset)
            dtype_number = DTYPES.index(dtype.name) if dtype.name in DTYPES else len(DTYPES)
            places += [*where, dtype_number, len(shape), *shape]
    return {
        "names": "".join(f"{line}\n" for line in lines),
        "places": np.array(places, np.int64),
        "values": np.array(values or [0], np.float64),  # XLA has no empty list of numbers
    }


def _lower(context: Any, *buffers: Any, call: NativeCall) -> Any:
    rule = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(call.aliases))
    return rule(context, *buffers, **_attributes(call.kernels))


@partial(jax.jit, static_argnames="call")
def _run_alone(*buffers: Array, call: NativeCall) -> Sequence[Array]:
    return native_call_p.bind(*buffers, call=call)


native_call_p = Primitive("native_call")
native_call_p.multiple_results = True
native_call_p.def_abstract_eval(lambda *_, call: call.results)
native_call_p.def_impl(_run_alone)
mlir.register_lowering(native_call_p, _lower)
