"""The CPU time that a model's `warmup()` spends on its programs for a TPU. No weights are made.

    python benchmarks/compile_time.py FOLDER --devices 8 [--one-program] [--stand-in]

It traces and lowers them for v6e. With --stand-in, it also compiles them, but for virtual CPU devices
and with XLA's attention: that is not the TPU's compiler. The small programs of steering and of block copies
are left out.
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from tpullm.bench.cost_model import CHIPS, abstract_mesh
from tpullm.config import EngineConfig
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import mesh_of
from tpullm.executor.interventions import FunctionRunner
from tpullm.executor.programs import Compiler, described
from tpullm.kernels.backend import TPU_TUNING
from tpullm.weights.config import ModelConfig


def time_warmup(setup: ModelSetup, target: str) -> Counter[str]:
    """Runs the real `warmup()`, in which each program is built once and then returns zeros."""
    totals: Counter[str] = Counter()
    real_jit = Compiler.jit

    def typed(leaf):
        return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else described(leaf, setup.mesh)

    def result(leaf):
        return pools.get(leaf.shape) or np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    def jit(compiler, function, donate=()):
        jitted, built = real_jit(compiler, function, donate), {}

        def call(*given):
            arguments = jax.tree.map(typed, given)
            leaves, structure = jax.tree.flatten(arguments)
            if (key := (structure, *leaves)) not in built:
                start = time.process_time()
                traced = jitted.trace(*arguments)
                lowered, middle = traced.lower(lowering_platforms=(target,)), time.process_time()
                if target == "cpu":
                    lowered.compile()
                totals.update(programs=1, lowering=middle - start, compiling=time.process_time() - middle)
                built[key] = jax.tree.map(result, traced.out_info)
            return built[key]

        return call

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Compiler, "jit", jit))
        stack.enter_context(jax.sharding.use_abstract_mesh(setup.mesh.abstract_mesh))
        executor = setup.executor(setup.shapes, setup.limits, setup.shapes.vocab_size)
        pools = {pool.shape: pool for pool in executor.pools.types()}
        stack.enter_context(mock.patch.object(executor, "_caches", executor.pools.types()))
        stack.enter_context(mock.patch("tpullm.executor.sampler.Sampler._processed", lambda _, x, *rest: x))
        stack.enter_context(mock.patch.object(executor, "copy_blocks"))
        stack.enter_context(mock.patch.object(FunctionRunner, "apply", lambda *given, masks: (given[3], {})))
        stack.enter_context(mock.patch("jax.set_mesh", lambda mesh: ExitStack()))
        executor.warmup()
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="it needs config.json alone")
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--one-program", action="store_true", help="for all layers, as a shallow model has")
    parser.add_argument("--stand-in", action="store_true")
    given = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", given.devices)
    jax.config.update("jax_enable_compilation_cache", False)

    mesh = mesh_of(jax.devices()) if given.stand_in else abstract_mesh(CHIPS["v6e"], given.devices)
    config = EngineConfig(max_model_len=8192, num_blocks=2048, kernels="xla" if given.stand_in else "auto")
    setup = ModelSetup(ModelConfig.read(given.folder), config, mesh)
    tuning = TPU_TUNING if given.one_program else TPU_TUNING.for_depth(len(setup.shapes.layers))
    setup.backend = replace(setup.backend, tuning=tuning)
    totals = time_warmup(setup, "cpu" if given.stand_in else "tpu")
    print(f"{totals['programs']} programs; traced and lowered in {totals['lowering']:.1f} s of CPU")
    if given.stand_in:
        print(f"compiled FOR A CPU, as a stand-in, in {totals['compiling']:.1f} s of CPU")
