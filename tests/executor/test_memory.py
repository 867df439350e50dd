"""How an accelerator's memory is divided, by shapes alone, and what a user hears when it runs out."""

import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from tests.helpers import finals, greedy, run, tokens
from tests.models.published import PUBLISHED
from tpullm import ConfigError, Engine, OutOfMemoryError
from tpullm.config import GIB, EngineConfig
from tpullm.executor.build import ModelSetup
from tpullm.executor.memory import STEP, explaining_memory
from tpullm.executor.paged import Pools
from tpullm.layers.sharding import TENSOR
from tpullm.weights.config import ModelConfig

LLAMA_8B = PUBLISHED["Llama-3-8B"]
SMALL = LLAMA_8B | {"num_hidden_layers": 1}
V5E, L4 = int(15.75 * GIB), int(0.75 * 22 * GIB)


def on(platform, config, **options):
    device = AbstractDevice({"tpu": "TPU v5 lite", "gpu": "NVIDIA L4"}[platform], 1, platform)
    mesh = AbstractMesh((1,), (TENSOR,), abstract_device=device)
    return ModelSetup(ModelConfig(config), EngineConfig(kernels="xla", **options), mesh)


def taken(setup, *arguments, **keywords):
    return setup.weight_bytes + setup.fit_pool(*arguments, **keywords).num_blocks * setup.page_bytes[0]


def test_each_engine_leaves_half_of_what_its_weights_left():
    setup, free = on("tpu", SMALL), V5E
    for _ in range(2):
        left = free - taken(setup, free, total=V5E)
        assert left == pytest.approx((free - setup.weight_bytes) / 2, rel=0.001)
        free = left


def test_a_share_is_of_the_whole_device_and_leaves_room_for_a_step():
    setup = on("tpu", SMALL, gpu_memory_utilization=0.3)
    assert taken(setup, V5E // 2, total=V5E) == taken(setup, V5E) == pytest.approx(0.3 * V5E, rel=0.001)
    everything = on("tpu", SMALL, gpu_memory_utilization=1, max_num_seqs=1024)
    assert 0.4 * GIB < V5E - taken(everything, V5E) < 0.6 * GIB
    for options in ({"gpu_memory_utilization": 0.1}, {"gpu_memory_utilization": 0.3, "num_blocks": 10_000}):
        with pytest.raises(ConfigError, match=r"allows only .* use a higher gpu_memory_utilization"):
            on("tpu", SMALL, **options).fit_pool(V5E)


def test_an_8b_model_starts_on_an_l4_and_is_told_what_would_fit_a_v5e():
    assert on("gpu", LLAMA_8B).fit_pool(L4).pool_capacity > 6000
    with pytest.raises(ConfigError, match="4,096 tokens .* quantization, .* max_model_len=2048 or"):
        on("tpu", LLAMA_8B).fit_pool(V5E)
    assert on("tpu", LLAMA_8B, max_model_len=2048).fit_pool(V5E).pool_capacity == 2048
    with pytest.raises(ConfigError, match="XLA_PYTHON_CLIENT_MEM_FRACTION"):
        on("gpu", SMALL).fit_pool(GIB)


def exhaust(*arguments, **keywords):
    """No machine has this much, so the error is JAX's own. A GPU could not even launch the larger."""
    jnp.zeros(2**58 if jax.default_backend() == "cpu" else 2**39, jnp.uint8).block_until_ready()


def test_an_engine_goes_on_after_each_call_that_ran_out_of_memory(tiny_llama, monkeypatch):
    engine = Engine(tiny_llama, max_num_seqs=1, max_num_batched_tokens=1, check_invariants=True)
    expected = tokens(engine, [3, 4], greedy())
    engine.add_request([3, 4], greedy(), request_id="waits")

    def release_and_return():
        with engine.released_pool():
            pass
        engine.state()

    for target, call, advice in (
        ("tpullm.executor.forward.Forward.__call__", engine.step, "max_num_batched_tokens"),
        ("tpullm.executor.sampler.Sampler.warmup", engine.warmup, "max_num_batched_tokens"),
        ("tpullm.executor.weights.are_finite", lambda: engine.update_weights(engine.params), "released_pool"),
        ("tpullm.executor.paged.Pools.new_caches", release_and_return, "KV pool"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(target, exhaust)
            with pytest.raises(OutOfMemoryError, match=advice) as caught:
                call()
        assert "gpu_memory_utilization" in str(caught.value)
    assert finals(run(engine))["waits"].outputs[0].token_ids == expected


def test_a_load_that_runs_out_of_memory_lets_its_weights_go(tiny_llama, monkeypatch):
    weights, executor_of = [], ModelSetup.executor

    def noting(setup, model, *arguments):
        weights.extend(map(weakref.ref, jax.tree.leaves(model)))
        return executor_of(setup, model, *arguments)

    monkeypatch.setattr(ModelSetup, "executor", noting)
    monkeypatch.setattr(Pools, "new_caches", exhaust)
    with pytest.raises(OutOfMemoryError, match="gpu_memory_utilization") as caught:
        Engine(tiny_llama)
    gc.collect()
    assert caught.traceback and weights and all(reference() is None for reference in weights)


@pytest.mark.parametrize(
    "text", ["INTERNAL: no", "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"]
)
def test_other_failures_pass_as_they_are(text):
    with pytest.raises(jax.errors.JaxRuntimeError), explaining_memory(STEP):
        raise jax.errors.JaxRuntimeError(text)
