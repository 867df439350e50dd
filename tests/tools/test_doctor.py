"""`tpullm doctor`, and that its cases can be built for the devices that it is meant for."""

import re
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.executor.test_trial import SwapsKeysAndValues
from tests.tiny_models import CONFIG
from tests.tpus import abstract_mesh
from tpullm.kernels import checks
from tpullm.kernels.cpu.backend import NativeBackend
from tpullm.kernels.cuda.backend import CudaBackend
from tpullm.kernels.cuda.cards import GPUS
from tpullm.kernels.pallas.backend import PallasBackend
from tpullm.tools.cli import main
from tpullm.tools.compile.gpu import kernel_uses
from tpullm.tools.doctor import report, timing

BFLOAT16 = jnp.dtype("bfloat16")


@pytest.mark.slow
def test_a_fault_is_reported_with_the_timings(monkeypatch, capsys):
    monkeypatch.setattr(timing, "_SMOLLM_135M", CONFIG | {"max_position_embeddings": 256})
    monkeypatch.setattr(report, "choose_backend", lambda *arguments: SwapsKeysAndValues())
    assert main(["doctor"]) == 1
    out, err = capsys.readouterr()
    assert f"jax      {jax.__version__}" in out and "the report above shows 1 fault" in err
    assert re.search(r"FAILED  norms and RoPE in float32: .* results differ", out)
    assert len(re.findall(r"decode, batch of (1|16) .* tokens/s, \d+% of the bandwidth", out)) == 2
    assert re.search(r"prefill of 255 .* tokens/s, \d+% of the FLOP/s", out)


def test_every_kernel_has_a_case():
    covered = {case.operation for case in report.cases_of_each_kind(BFLOAT16, 16)}
    assert covered == NativeBackend.kernels | CudaBackend.kernels | PallasBackend.kernels


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(("kernels", "count"), [("native", 21), ("cuda", 18), ("pallas", 16)])
def test_every_kernel_passes(kernels, count, capsys):
    assert main(["doctor", "--kernels", kernels]) == 0
    out = capsys.readouterr().out
    assert out.count("\n  ok  ") == count and ("Nothing was timed" in out) == (kernels != "native")


@pytest.mark.parametrize(
    ("gib", "devices", "layers"), [(11.25, 1, 15), (15.75, 1, 25), (15.75, 4, 32), (59, 1, 32)]
)
def test_an_accelerator_gets_the_layers_that_fit(monkeypatch, gib, devices, layers):
    monkeypatch.setattr(timing, "free_bytes", lambda devices: gib * 2**30)
    assert timing.model_for(Mock(platform="gpu"), devices)["num_hidden_layers"] == layers


def trace_cases(monkeypatch, backend, dtype, inspect):
    """Hand `inspect` each program that the cases would run, with its arguments' types."""

    def jit(function, **options):
        def call(*arguments):
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
            program = jax.jit(function, **options)
            return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), inspect(program, types))

        return call

    monkeypatch.setattr(checks, "jax", Mock(wraps=jax, jit=jit, ShapeDtypeStruct=jax.ShapeDtypeStruct))
    for case in report.cases_of_each_kind(dtype, backend.tuning.block_size):
        if case.operation in backend.kernels:
            case.require_support(backend)
            case.results(backend, np.random.default_rng(0), jax.devices()[0])


@pytest.mark.tpu_lowering
@pytest.mark.thorough
def test_the_cases_lower_for_a_tpu(monkeypatch):
    texts = []

    def lower(program, types):
        with jax.sharding.use_abstract_mesh(abstract_mesh("v5e", 1)):
            texts.append(jax.export.export(program, platforms=["tpu"])(*types).mlir_module())
            return program.eval_shape(*types)

    trace_cases(monkeypatch, PallasBackend.of("TPU v5 lite"), BFLOAT16, lower)
    assert sum("@tpu_custom_call" in text for text in texts) == 2 * 14 + 2


@pytest.mark.gpu_compiler
@pytest.mark.thorough
@pytest.mark.parametrize(("gpu", "dtype"), [("t4", "float16"), ("l4", "bfloat16")])
def test_the_cases_assemble_for_a_card(monkeypatch, gpu, dtype):
    jaxprs, card = [], GPUS[gpu].card

    def keep(program, types):
        jaxprs.append(program.trace(*types).jaxpr.jaxpr)
        return program.eval_shape(*types)

    trace_cases(monkeypatch, CudaBackend.of(card), jnp.dtype(dtype), keep)
    uses = kernel_uses(jaxprs, card)
    assert len(uses) == 9 and not [use for use in uses if use.local_bytes]
