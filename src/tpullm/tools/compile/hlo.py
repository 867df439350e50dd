"""Reads a compiled program's text, and finds what each of its launches reads and writes."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

ENTRY = "ENTRY"
_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CUBLAS = 'custom_call_target="__cublas'
_VIEWS = ("bitcast", "reshape")
_FREE = (*_VIEWS, "parameter", "constant", "tuple", "get-tuple-element", "opt-barrier", "add-dependency")
_READS_PART = ("slice", "dynamic-slice", "gather")
_WRITES_PART = {"scatter": 2, "dynamic-update-slice": 1}
"""These change their first operand in place. Each comes with the index of the operand that it writes."""


class HloArray(NamedTuple):
    size: int
    bits: int

    @property
    def num_bytes(self) -> int:
        return self.size * self.bits // 8


@dataclass(frozen=True, eq=False)
class Instruction:
    operation: str
    results: list[HloArray]
    operands: list["Instruction"]
    attributes: str

    @property
    def num_bytes(self) -> int:
        return sum(array.num_bytes for array in self.results)

    @property
    def source(self) -> "Instruction":
        """The instruction whose memory this one's result is."""
        return self.operands[0].source if self.operation in _VIEWS else self

    def attribute(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match and match[1]


Computation = dict[str, Instruction]


class Launch(NamedTuple):
    instruction: Instruction
    reads: list[int]
    """The bytes that it reads of each operand."""
    writes: list[HloArray]
    """The arrays that it writes. Of one that it changes in place, that is the part that changes."""


def read_hlo(text: str) -> dict[str, Computation]:
    """Return the computations by name, with the main one under ENTRY."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    for line in text.splitlines():
        if match := _COMPUTATION.match(line):
            current = computations[ENTRY if match[1] else match[2]] = {}
        elif match := _INSTRUCTION.match(line):
            name, types, operation, operands, attributes = match.groups()
            results = [
                HloArray(math.prod(map(int, filter(None, sizes.split(",")))), int(bits or 8))
                for bits, sizes in _ARRAY.findall(types)
            ]
            if _CUBLAS in attributes:
                results = results[:1]  # the other is scratch, which a product seldom touches
            inputs = [current[operand] for operand in re.findall(r"%([^\s,]+)", operands)]
            current[name] = Instruction(
                operation, results, inputs, operands if operation == "parameter" else attributes
            )
    return computations


def launches(computations: dict[str, Computation]) -> Iterator[Launch]:
    """Yield the main computation's work. A launch reads each byte once, as it would with a perfect cache."""
    for instruction in computations[ENTRY].values():
        if instruction.operation in _FREE or instruction.operation.endswith("-done"):
            continue
        if instruction.operation == "fusion":
            yield _fusion(instruction, computations[instruction.attribute(r"calls=%([^\s,]+)") or ""])
        else:
            reads = [operand.num_bytes for operand in instruction.operands]
            yield Launch(instruction, reads, instruction.results)


def _fusion(instruction: Instruction, body: Computation) -> Launch:
    def bytes_read(parameter: Instruction) -> int:
        total = 0
        for user in body.values():
            for index, operand in enumerate(user.operands):
                if operand.source is not parameter or user.operation in _VIEWS:
                    continue
                if index == 0 and user.operation in _READS_PART:
                    total += user.num_bytes
                elif index > 0 or user.operation not in _WRITES_PART:
                    total += parameter.num_bytes
        return min(total, parameter.num_bytes)

    def written(result: Instruction) -> Instruction:
        return result.operands[_WRITES_PART[result.operation]] if result.operation in _WRITES_PART else result

    parameters = [one for one in body.values() if one.operation == "parameter"]
    parameters.sort(key=lambda parameter: int(parameter.attributes))
    *_, root = body.values()
    products = [one for one in body.values() if _CUBLAS in one.attributes]
    results = products or (root.operands if root.operation == "tuple" else [root])
    writes = [array for result in results for array in written(result.source).results]
    return Launch(instruction, list(map(bytes_read, parameters)), writes)
