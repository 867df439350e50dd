"""Pages that go to the host's memory and come back, on real kernels."""

import json

import pytest

from tests.helpers import greedy, tokens
from tests.models import tiny
from tpullm import Engine

pytestmark = pytest.mark.slow
THOROUGH = pytest.mark.thorough


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"kernels": "xla", "tensor_parallel_size": 2, "kv_cache_dtype": "fp8"}),
        ("qwen3_5_text", {}),
        ("gemma4_text", {}),
        pytest.param("qwen3_5_text", {"tensor_parallel_size": 2}, marks=THOROUGH),
        pytest.param("llama", {"speculative_config": "itself"}, marks=THOROUGH),
    ],
    ids=str,
)
def test_a_hit_on_the_host_gives_the_bits_of_a_hit_in_the_pool(family, options, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **tiny.FAMILIES[family]}))
    if "speculative_config" in options:
        options = {"speculative_config": {"model": tmp_path}}
    limits = {"block_size": 16, "max_num_seqs": 1, "max_model_len": 64, "max_num_batched_tokens": 16}
    options = limits | {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "float32"} | options
    prompts = [[3 + (i * i + first) % 13 for i in range(50)] for first in range(8)]
    params = greedy(4, logprobs=3, ignore_eos=True)
    with Engine(tmp_path, num_blocks=12, kv_offload_bytes=2**28, check_invariants=True, **options) as engine:
        _, in_pool, *_, on_host = (
            engine.generate([p], params)[0] for p in [prompts[0], *prompts, prompts[0]]
        )
        assert engine.stats().num_loaded_bytes
    assert in_pool.num_cached_tokens == on_host.num_cached_tokens == 48
    assert on_host.outputs == in_pool.outputs


def test_warmup_compiles_the_transfers_and_changes_no_page(tiny_llama):
    options = {"block_size": 16, "num_blocks": 2, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    with Engine(tiny_llama, kv_offload_bytes=2**20, skip_tokenizer_init=True, **options) as engine:
        first = tokens(engine, [3] * 17, greedy())
        engine.warmup()
        compiled = engine.stats().num_compilations
        tokens(engine, [4] * 17, greedy())
        assert tokens(engine, [3] * 17, greedy()) == first
        assert engine.stats().num_loaded_bytes and engine.stats().num_compilations == compiled
