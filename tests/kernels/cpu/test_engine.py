"""Which kernels an engine gets, and what stays the same whichever they are."""

import gc
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from tests.helpers import greedy, tokens
from tests.tiny_models import write_tiny_llama
from tpullm import ConfigError, Engine, SamplingParams
from tpullm.kernels import selector
from tpullm.kernels.contract import AttentionSpec, Paging
from tpullm.kernels.cpu import library, toolchain

SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "num_blocks": 4, "max_model_len": 64}


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    """Large enough for its kernels to be shared between threads."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32}
    return write_tiny_llama(tmp_path_factory.mktemp("wide"), **sizes)


def test_the_engine_says_what_runs(installed, tiny_llama):
    assert (
        Engine(tiny_llama, **SMALL).kernels
        == Engine(tiny_llama, kernels="native", **SMALL).kernels
        == installed.name
    )
    assert installed.name.startswith(f"native ({installed.library.level}, ")
    assert Engine(tiny_llama, kernels="xla", **SMALL).kernels == "xla"
    assert (
        Engine(tiny_llama, attention_backend="xla", **SMALL).kernels == f"{installed.name}, with XlaAttention"
    )
    with pytest.raises(ConfigError, match="kernels must be one of 'auto', 'native', 'cuda', 'pallas', 'xla'"):
        Engine(tiny_llama, kernels="fast")
    with pytest.raises(ConfigError, match="kernels='native' is for CPUs, and this engine runs on a TPU"):
        selector.choose_backend("native", "auto", jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu"))


@pytest.mark.parametrize("kernels", ["native", "xla"])
@pytest.mark.parametrize("attention", ["native", "xla"])
def test_only_native_attention_leaves_its_pool_unwritten(installed, kernels, attention):
    backend = selector.choose_backend(kernels, attention, jax.sharding.AbstractDevice("cpu", 1, "cpu"))
    spec, paging = AttentionSpec(2, 1, 8, 1.0), Paging(4, 16, np.dtype("float32"), 1, 1)
    program = jax.make_jaxpr(lambda: backend.empty_pages(spec, paging))()
    assert ("reserve" in str(program)) == (attention == "native")


def test_a_library_from_other_sources_is_not_used_and_that_is_said_once(installed, tiny_llama, monkeypatch):
    monkeypatch.setattr(toolchain, "checksum", lambda: -1)
    monkeypatch.setattr(selector, "open_library", library.open_library.__wrapped__)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [Engine(tiny_llama, **SMALL).kernels for _ in range(2)] == ["xla"] * 2
    assert ["runs on XLA" in str(warning.message) for warning in said].count(True) == 1
    for option in ("kernels", "attention_backend"):
        with pytest.raises(ConfigError, match=f"{option}='native' needs .* sources have changed"):
            Engine(tiny_llama, **{option: "native"})


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs Linux")
def test_the_command_shows_a_capped_instruction_set_and_the_allowed_cores(installed, monkeypatch):
    plainest = next(next(iter(own)) for own in toolchain.LEVELS.values() if installed.library.level in own)
    core = min(os.sched_getaffinity(0))
    script = (
        f"import os, tpullm.tools.cli; os.sched_setaffinity(0, [{core}]); tpullm.tools.cli.main(['info'])"
    )
    monkeypatch.setenv("TPULLM_CPU_ISA", plainest)
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert f"kernels  native ({plainest}, 1 thread)" in shown and f"jax      {jax.__version__}" in shown
    monkeypatch.setenv("TPULLM_CPU_ISA", "sse2")
    with pytest.raises(ConfigError, match=f"TPULLM_CPU_ISA must be one of '{plainest}'"):
        library.open_library.__wrapped__()


def test_engines_in_threads_share_the_pool_which_then_sleeps(installed, wide_llama):
    engines, params = [Engine(wide_llama, **SMALL) for _ in range(3)], greedy(50, logprobs=1, ignore_eos=True)
    alone = engines[0].generate([5, 6, 7], params)[0].outputs
    with ThreadPoolExecutor(3) as threads:
        runs = threads.map(
            lambda engine: [engine.generate([5, 6, 7], params)[0].outputs for _ in range(4)], engines
        )
        assert list(runs) == [[alone] * 4] * 3
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.4)
    assert time.process_time() - before < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"quantization": "int4"}], ids=str)
def test_params_and_seeded_tokens_are_those_of_xla(installed, tiny_llama, options):
    ours, theirs = (Engine(tiny_llama, kernels=name, **options, **SMALL) for name in ("native", "xla"))

    def contents(engine):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.sharding, np.asarray(x).tobytes()), engine.params)

    assert contents(ours) == contents(theirs)
    halved = jax.tree.map(lambda x: np.asarray(x) / 2 if x.dtype.itemsize > 1 else x, theirs.params)
    params, made = SamplingParams(seed=3, top_p=0.9, max_tokens=12, ignore_eos=True), []
    for _ in range(2):
        made.append(tokens(ours, [5, 6, 7], params))
        assert made[-1] == tokens(theirs, [5, 6, 7], params)
        for engine in (ours, theirs):
            engine.update_weights(halved)
    assert made[0] != made[1] and contents(ours) == contents(theirs)


@pytest.mark.slow
def test_a_second_copy_of_the_weights_lasts_only_while_it_is_held(installed, wide_llama):
    def resident():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays()) - others

    others = 0
    others = resident()
    engine = Engine(wide_llama, **SMALL)
    engine.generate([5], greedy(2))
    generating, params = resident(), engine.params
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert generating < 1.1 * size and resident() > 1.9 * size
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, params, engine.params)))
    engine.update_weights(params)
    del params
    assert engine.model and resident() < 1.1 * size
    ids = np.array([[5, 6, 7]])
    inside = jax.jit(lambda: engine.model.logprobs(engine.params, ids, ids > 0))()
    np.testing.assert_allclose(inside, engine.model.logprobs(engine.params, ids, ids > 0), atol=1e-4)
