"""Compiles an engine's programs with XLA's GPU compiler and ptxas, and counts what a decode step would do."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr

from tpullm.batch.inputs import Ragged
from tpullm.bench.cost_model import CostModel
from tpullm.config import GIB
from tpullm.errors import ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.compat import nested_jaxprs
from tpullm.executor.programs import Program
from tpullm.executor.sizes import bytes_in, modules_in, weight_costs
from tpullm.kernels.cuda.attention import CudaAttention
from tpullm.kernels.cuda.cards import GPUS, Card
from tpullm.kernels.cuda.launch import PTX_TARGET
from tpullm.layers.linear import Linear
from tpullm.layers.moe import MixtureOfExperts
from tpullm.tools.compile.hlo import Instruction, Launch, launches, read_hlo
from tpullm.tools.compile.programs import AbstractEngine, main_programs, sampler_programs, scratch_bytes
from tpullm.tools.compile.reports import DecodeStep, GpuReport, KernelUse

_ROWS, _CONTEXT = 16, 2048
_SMALLEST_MATRIX = 2**20
"""A matrix of fewer bytes, such as a router, may be smaller than its product."""
_THUNK = re.compile(r"^\s*(?:\d+: )?k([A-Z]\w+)", re.MULTILINE)
_WAITS = ("While", "Conditional")


class _Compiled(NamedTuple):
    scratch: int
    thunks: list[str]
    """The kind of each thing that XLA's runtime would do, such as "CustomKernel" or "While"."""
    launches: list[Launch]


def gpu_report(gpu: str, setup: ModelSetup, image_tokens: int) -> GpuReport:
    card, mesh = GPUS[gpu].card, setup.mesh
    share = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75"))  # what JAX would take of the card
    engine = AbstractEngine(setup, int(share * GPUS[gpu].memory_gib * GIB), image_tokens)
    executor = engine.executor
    rows = min(_ROWS, engine.limits.max_rows)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        forward = executor.forward_program(next(size for size in executor.token_sizes if size >= rows))
        sampler = sampler_programs(executor, mesh, forward, executor.sampler.sizes[0])
        decode = [forward, sampler["head"], sampler["sample"]]
        programs = {program.name: program for program in [*decode, *main_programs(executor, mesh)]}
        compiled = {name: _compile(program) for name, program in programs.items()}
        jaxprs = [program.function.trace(*program.arguments).jaxpr.jaxpr for program in programs.values()]
    return GpuReport(
        **vars(engine.fit({name: one.scratch for name, one in compiled.items()})),
        gpu=gpu,
        dtype=setup.dtype.name,
        decode=_decode_step(engine, rows, [compiled[program.name] for program in decode]),
        kernel_uses=kernel_uses(jaxprs, card),
        most_shared_bytes=card.shared_bytes,
    )


def _compile(program: Program) -> _Compiled:
    with tempfile.TemporaryDirectory() as folder:
        compiled = program.function.lower(*program.arguments).compile({"xla_dump_to": folder})
        (sequence,) = Path(folder).glob("*.thunk_sequence.txt")
        thunks = _THUNK.findall(sequence.read_text())
    return _Compiled(scratch_bytes(compiled), thunks, list(launches(read_hlo(compiled.as_text() or ""))))


def _decode_step(engine: AbstractEngine, rows: int, programs: Sequence[_Compiled]) -> DecodeStep:
    setup, limits = engine.setup, engine.limits
    context = max(1, min(_CONTEXT, limits.max_model_len, engine.pool_tokens // rows))
    model = CostModel.of(setup)
    costs = [cost.num_bytes for cost in model.pass_costs([(context - 1, 1)] * rows, rows, rows)]
    cache_sizes = set(map(bytes_in, jax.tree.leaves(engine.executor.pools.types())))
    weights = [linear.form.weight_type for linear in modules_in(setup.shapes, Linear)]
    matrix_sizes = {size for size in map(bytes_in, weights) if size >= _SMALLEST_MATRIX}
    mixtures = modules_in(setup.shapes, MixtureOfExperts)
    share_of_experts = weight_costs(mixtures[0])[-1].share_read(rows) if mixtures else 1

    # What a kernel reads of the pool depends on the rows, and is what they need.
    moved = sum(costs[len(model.token_weights) + len(model.logits_weights) :]) + _partial_bytes(
        engine, rows, context
    )
    pool_copies = widened = 0
    for instruction, reads, writes in (launch for program in programs for launch in program.launches):
        if instruction.attribute(r'custom_call_target="([^"]+)"') == PTX_TARGET:
            moved += _kernel_bytes(instruction, cache_sizes, share_of_experts)
            continue
        if instruction.operation == "while":  # it reads what it writes, and hands a pool on as it is
            moved += 2 * sum(array.num_bytes for array in writes if array.num_bytes not in cache_sizes)
            continue
        moved += sum(reads) + sum(array.num_bytes for array in writes)
        if any(array.num_bytes in cache_sizes for array in writes):
            pool_copies += 1
        else:
            arguments = [
                one.results[0] for one in instruction.operands if one.source.operation == "parameter"
            ]
            sizes = [argument.size for argument in arguments if argument.num_bytes in matrix_sizes]
            widened += any(array.size >= size for array in writes for size in sizes)
    thunks = [thunk for program in programs for thunk in program.thunks]
    return DecodeStep(
        rows=rows,
        context=context,
        launches=len(thunks),
        num_layers=len(setup.shapes.layers),
        host_waits=sum(thunk in _WAITS for thunk in thunks),
        pool_copies=pool_copies,
        widened_matrices=widened,
        moved_bytes=round(moved),
        least_bytes=round(sum(costs)),
    )


def _kernel_bytes(kernel: Instruction, cache_sizes: set[int], share_of_experts: float) -> float:
    """Count a CUDA kernel's arrays once each, but for those of which the rows decide how much is touched."""
    name = kernel.attribute(r'\bname = \\?"(\w+)')
    first, *others = dict.fromkeys(operand.source for operand in kernel.operands)  # less the stand-ins
    if name == "merge_attention":
        return 0
    if name == "matmul" and kernel.operands[-1].source is not first:  # it has counts, so it is the experts'
        return first.num_bytes + share_of_experts * sum(one.num_bytes for one in others) + kernel.num_bytes
    results = kernel.results[:1] if name == "attention" else kernel.results
    sizes = [one.num_bytes for one in (first, *others)] + [array.num_bytes for array in results]
    return sum(size for size in sizes if size not in cache_sizes)


def _partial_bytes(engine: AbstractEngine, rows: int, context: int) -> int:
    """Count what attention moves because it splits the keys between thread blocks."""
    attention, paging = engine.setup.backend.attention, engine.executor.pools.pagings[0]
    if not isinstance(attention, CudaAttention):
        return 0
    tables = np.zeros((rows, paging.max_blocks_per_row), np.int32)
    ragged = Ragged.of([context - 1] * rows, [1] * rows, tables, paging.block_size)
    return sum(2 * attention.partial_bytes(ragged, spec, paging) for spec in engine.attention_specs)


def kernel_uses(jaxprs: Sequence[Jaxpr], card: Card) -> list[KernelUse]:
    """Assemble the CUDA kernels of traced programs for a card, as its driver would."""
    uses: dict[str, list[tuple[int, int, int]]] = {}
    for name, ptx, shared_bytes in sorted({kernel for jaxpr in jaxprs for kernel in _kernels_in(jaxpr)}):
        uses.setdefault(name, []).append((*_assemble(ptx, card), shared_bytes))
    return [KernelUse(name, *map(max, zip(*forms, strict=True))) for name, forms in uses.items()]


def _kernels_in(jaxpr: Jaxpr) -> Iterator[tuple[str, str, int]]:
    for equation in jaxpr.eqns:
        if equation.params.get("target_name") == PTX_TARGET:
            attributes = dict(equation.params["attributes"])
            yield attributes["name"], attributes["kernel_data"], attributes["shared_mem_bytes"]
        for body in nested_jaxprs(equation):
            yield from _kernels_in(body.jaxpr)


def _assemble(ptx: str, card: Card) -> tuple[int, int]:
    """Return a kernel's registers, and the bytes that each thread keeps in memory instead."""
    from cuda.pathfinder import find_nvidia_binary_utility  # it is there if a kernel was compiled

    if not (ptxas := find_nvidia_binary_utility("ptxas")):
        raise ConfigError("ptxas cannot be found; 'tpullm[cuda]' brings it")
    command = [ptxas, "-v", f"-arch=sm_{card.capability}", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True, check=False)
    figures = re.search(r"(\d+) bytes stack frame.*Used (\d+) registers", done.stderr, re.DOTALL)
    if done.returncode or not figures:
        raise ConfigError(f"ptxas refused a kernel:\n{done.stderr[-2000:]}")
    return int(figures[2]), int(figures[1])
