"""The bytes that a traced program moves to and from one device's HBM, counted without a compiler.

A kernel's are the copies that it makes. XLA's operations follow a model of fusion: cheap ones are
computed inside the matmul before them or whatever reads them, and every other result is written to HBM and
read back. A compiler may keep small arrays on the chip, or fuse less.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from tpullm.executor.programs import Program
from tpullm.executor.sizes import bytes_in
from tpullm.kernels.pallas.copies import PRODUCTS, Load, size_of
from tpullm.kernels.xla import grouped

_COLLECTIVES = {"psum": "all-reduce", "pmax": "all-reduce", "all_gather": "all-gather"}
_VIEWS = ("name", "reshape", "squeeze", "with_memory_space_constraint")
_SLICES = ("slice", "dynamic_slice", "split", "unstack")
_IN_PLACE = ("dynamic_update_slice", "scatter")
_READ_FUSED = ("dot_general", "reduce_", "argm", "cum")
"""These, by the start of their names, can compute their inputs as they go."""
_READ_STORED = ("gather", "sort", "top_k", "scan", "custom_call", "conv_", "triangular", "loop edge")
_BODIES = ("jaxpr", "call_jaxpr")


class Traffic(NamedTuple):
    moved: float
    """The attention kernel's copies are left out, since they depend on the rows."""
    scratch: int
    """The most that is in HBM at once, beside the arguments."""
    collectives: list[tuple[str, int]]
    """Each is an operation and the bytes of its result."""


@dataclass(eq=False)
class _Value:
    size: int
    uses: int = 0
    sources: dict[tuple["_Value", "_Value"], float] = field(default_factory=dict)
    """The bytes that reading it takes, by the stored value and the slice of that."""
    stored: bool = False
    awaits_epilogue: bool = False
    """A matmul's result, or what follows one, is stored before any but a cheap operation reads it."""


class _Equation(NamedTuple):
    name: str
    inputs: list[_Value]
    outputs: list[_Value]
    times: float
    equation: JaxprEqn


def traffic_of(program: Program, load: Load) -> Traffic:
    """The experts' loop runs once for each expert that has rows, and any other loop runs once."""
    jaxpr = program.function.trace(*program.arguments).jaxpr.jaxpr
    arguments = [_Value(bytes_in(leaf), stored=True) for leaf in jax.tree.leaves(program.arguments)]
    for argument in arguments:
        argument.sources = {(argument, argument): argument.size}
    operations: dict[Hashable, _Equation] = {}
    results = _flatten(jaxpr, arguments, 1, load, operations)
    counter = _TrafficCounter(load)
    for operation in operations.values():
        counter.run(operation)
    counter.times = 1
    for result in results:
        counter.store(result)
        counter.mark_live(result)
    return Traffic(counter.moved, counter.scratch(), counter.collectives)


def _flatten(
    jaxpr: Jaxpr, arguments: Sequence[_Value], times: float, load: Load, operations: dict[Hashable, _Equation]
) -> list[_Value]:
    """Add a jaxpr's operations and those of all that it calls, equal ones once, and return its results."""
    values: dict[object, _Value] = dict(zip(jaxpr.invars, arguments, strict=True))

    def value(atom: Any) -> _Value:
        return _Value(0) if isinstance(atom, Literal) or atom not in values else values[atom]

    def add(name: str, inputs: list[_Value], outputs: list[_Value], times: float) -> list[_Value]:
        numbers = [str(atom) for atom in equation.invars if isinstance(atom, Literal)]
        arrays = [operand for operand in inputs if operand.size]
        key = (name, times, *equation.params.items(), *numbers, *arrays)
        if key not in operations:
            for operand in inputs:
                operand.uses += 1
            operations[key] = _Equation(name, inputs, outputs, times, equation)
        return operations[key].outputs

    def call(body: Any, inputs: list[_Value], times: float) -> list[_Value]:
        return _flatten(getattr(body, "jaxpr", body), inputs, times, load, operations)

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, list(map(value, equation.invars))
        name = params["name"] if params.get("name") in PRODUCTS else name
        body = next((params[key] for key in _BODIES if key in params), None)
        if name == "while":
            iterations = times * (load.experts if grouped.LOOP in str(equation.source_info.name_stack) else 1)
            add("loop edge", inputs, [], times)
            outputs = call(params["body_jaxpr"], inputs[params["cond_nconsts"] :], iterations)
            add("loop edge", outputs, [], iterations)
        elif name == "cond":  # the last branch is the one for a true condition, or for any platform
            outputs = call(params["branches"][-1], inputs[1:], times)
        elif body is not None and name not in (*PRODUCTS, "pallas_call", "scan"):
            outputs = call(body, inputs, times)
        else:
            sizes = [size_of(var.aval) for var in equation.outvars]  # type: ignore[arg-type]
            outputs = add(name, inputs, list(map(_Value, sizes)), times)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(value, jaxpr.outvars))


class _TrafficCounter:
    def __init__(self, load: Load) -> None:
        self.moved, self.times, self._load, self._now = 0.0, 1.0, load, 0
        self.collectives: list[tuple[str, int]] = []
        self._born: dict[_Value, int] = {}
        self._last_read: dict[_Value, int] = {}

    def run(self, operation: _Equation) -> None:
        name, inputs, outputs, self.times, _ = operation
        self._now += 1
        if name in PRODUCTS or name == "pallas_call":
            self._launch(operation)
        elif name.startswith(_IN_PLACE):
            target, *rest = inputs
            self.store(target)
            self._read(*rest)
            self.moved += self.times * max(operand.size for operand in rest)
            outputs[0].sources, outputs[0].stored = target.sources, True
        elif name.startswith((*_READ_FUSED, *_READ_STORED, *_COLLECTIVES)):
            # The compiler writes out a matrix that it has to scale before a matmul.
            scaled = inputs[1:] if name == "dot_general" and len(inputs[1].sources) > 1 else []
            for operand in scaled if name.startswith(_READ_FUSED) else inputs:
                self.store(operand)
            if name == "gather":
                self.moved += self.times * outputs[0].size
                self.mark_live(inputs[0])
            self._read(*(inputs[1:] if name == "gather" else inputs if outputs else ()))
            if name == "dot_general" and outputs[0].uses == 1:
                outputs[0].awaits_epilogue = True
            else:
                self._write(*outputs)
            if name in _COLLECTIVES:
                self.collectives += [(_COLLECTIVES[name], output.size) for output in outputs]
        else:
            for output in outputs:
                self._fuse(name, inputs, output)

    def store(self, value: _Value) -> None:
        if not value.stored and value.size:
            value.awaits_epilogue = False
            self._read(value)
            self._write(value)

    def mark_live(self, value: _Value) -> None:
        self._last_read.update({source: self._now for source, _ in value.sources})

    def scratch(self) -> int:
        changes: Counter[int] = Counter()
        for value, born in self._born.items():
            changes[born] += value.size
            changes[self._last_read.get(value, born) + 1] -= value.size
        return max(accumulate(change for _, change in sorted(changes.items())), default=0)

    def _fuse(self, name: str, inputs: Sequence[_Value], output: _Value) -> None:
        if name in _SLICES:
            if inputs[0].awaits_epilogue:
                self.store(inputs[0])
            share = output.size / max(inputs[0].size, 1)
            output.sources = {(source, output): share * n for (source, _), n in inputs[0].sources.items()}
        else:
            output.sources = {key: size for operand in inputs for key, size in operand.sources.items()}
        output.stored = name in _VIEWS and inputs[0].stored
        output.awaits_epilogue = any(operand.awaits_epilogue for operand in inputs)
        cost = sum(output.sources.values())
        cheaper_to_keep = cost * output.uses > cost + output.size * (1 + output.uses)
        if cheaper_to_keep or (output.awaits_epilogue and output.uses > 1):
            self.store(output)

    def _launch(self, operation: _Equation) -> None:
        name, inputs, outputs, times, equation = operation
        aliases = equation.params.get("input_output_aliases", ())
        aliased = {result: inputs[operand] for operand, result in aliases}
        for operand in inputs:
            self.store(operand)
            self.mark_live(operand)
        for index, output in enumerate(outputs):
            if index in aliased:
                output.sources, output.stored = aliased[index].sources, True
            else:
                self._place(output)
        if name in PRODUCTS:
            *operands, result = (var.aval for var in (*equation.invars, *equation.outvars))
            self.moved += times * PRODUCTS[name](operands, result, self._load)  # type: ignore[arg-type]

    def _read(self, *values: _Value) -> None:
        for value in values:
            if value.awaits_epilogue:
                self.store(value)
            self.moved += self.times * sum(value.sources.values())
            self.mark_live(value)

    def _write(self, *values: _Value) -> None:
        for value in values:
            self.moved += self.times * value.size
            self._place(value)

    def _place(self, value: _Value) -> None:
        value.sources, value.stored, self._born[value] = {(value, value): value.size}, True, self._now
