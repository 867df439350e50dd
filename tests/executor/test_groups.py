"""Cache groups and their pools, against the same model with dense attention."""

import json
from dataclasses import replace

import jax
import numpy as np
import psutil
import pytest

from tests.helpers import finals, greedy
from tests.tiny_models import CONFIG
from tpullm import Engine
from tpullm.config import GIB, CacheGroup, EngineConfig, Limits
from tpullm.executor.build import ModelSetup, pool_sizes_in
from tpullm.executor.devices import mesh_of
from tpullm.executor.paged import CacheLayout
from tpullm.kernels.contract import AttentionSpec
from tpullm.layers.rope import Rope
from tpullm.models.llama import Llama
from tpullm.models.registry import FAMILIES
from tpullm.weights.config import ModelConfig

FULL = AttentionSpec(4, 2, 8, 1.0)
LOCAL = replace(FULL, window=6)


class TwoHeadSizes(Llama):
    def spec(self, config, index):
        return replace(FULL, head_dim=16) if index == 1 else LOCAL

    def rope(self, config, index):
        return Rope.of(config, self.spec(config, index).head_dim)


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_model_with_two_head_sizes_frees_its_window_blocks(tmp_path, monkeypatch, backend):
    monkeypatch.setitem(FAMILIES, "two_head_sizes", TwoHeadSizes)
    config = CONFIG | {"model_type": "two_head_sizes", "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"block_size": 4, "num_blocks": 14, "max_num_batched_tokens": 8, "attention_backend": backend}
    engine = Engine(tmp_path, load_format="dummy", skip_tokenizer_init=True, check_invariants=True, **options)
    for name, prompt in {"a": range(5, 26), "b": range(5, 19)}.items():
        engine.add_request(list(prompt), greedy(20, ignore_eos=True, logprobs=0), request_id=name)
    steps, held = [], []
    while engine.has_unfinished_requests():
        steps.append(engine.step())
        held += [[len(table.held) for table in row.tables] for row in steps[-1].plan.rows]
    assert np.max(held, axis=0).tolist() == [10, 4]
    assert any(event.kind == "preempted" for step in steps for event in step.events)
    for output in finals(steps).values():
        (sample,) = output.outputs
        ids = np.array([output.prompt_token_ids + sample.token_ids])
        dense = engine.model.logprobs(engine.params, ids, np.ones_like(ids))[0, -20:]
        paged = [entry[id_].logprob for entry, id_ in zip(sample.logprobs, sample.token_ids, strict=True)]
        np.testing.assert_allclose(paged, dense, atol=1e-4)


def test_one_full_layer_among_28_makes_two_groups():
    layout = CacheLayout.of([LOCAL] * 13 + [FULL] + [LOCAL] * 14, 100, free_windows=True)
    assert layout.groups == (CacheGroup(), CacheGroup(window=6, pool=1))
    assert layout.page_bytes(lambda spec: 1) == [1, 27]
    assert sorted(cache for _, cache in layout.places) == list(range(28))


def test_groups_with_pages_of_one_shape_share_a_pool():
    layout = CacheLayout.of([LOCAL, LOCAL, FULL] * 4, 100, free_windows=True)
    assert layout.groups == (CacheGroup(), CacheGroup(window=6), CacheGroup(window=6))
    assert layout.page_bytes(lambda spec: 1) == [4]


@pytest.mark.parametrize(
    ("page_bytes", "seqs", "sizes"),
    [([1, 9], 999, [505, 55]), ([9, 1], 999, [100, 100]), ([1, 9], 2, [946, 6])],
    ids=["half the bytes", "no more blocks than the first", "no more than can be used"],
)
def test_a_windows_pool_leaves_room_for_long_samples(page_bytes, seqs, sizes):
    limits = Limits(10_000, seqs, 3, 4, 1, (CacheGroup(), CacheGroup(window=6, pool=1)))
    assert pool_sizes_in(1000, page_bytes, limits) == sizes
    assert [len(blocks) for blocks in limits.with_pools(sizes).pools] == sizes


def qwen3_5(**options):
    """The shapes of Qwen3.5-0.8B's language model."""
    config = {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "full_attention_interval": 4,
        "head_dim": 256,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262144,
        "num_attention_heads": 8,
        "num_hidden_layers": 24,
        "num_key_value_heads": 2,
        "rope_parameters": {"partial_rotary_factor": 0.25, "rope_theta": 1e7},
        "tie_word_embeddings": True,
        "vocab_size": 248320,
    }
    return ModelSetup(ModelConfig(config), EngineConfig(**options), mesh_of(jax.devices()[:1]))


def bytes_of(setup, limits):
    return limits.num_states * setup.layout.slot_bytes + limits.num_blocks * setup.page_bytes[0]


def test_states_grow_with_free_memory_and_cost_none_until_they_are_written(installed):
    setup = qwen3_5()
    assert setup.layout.slot_bytes == 18 * 16 * (128 * 128 + 3 * 384) * 4
    fitted = {gib: setup.fit_pool(gib * GIB) for gib in (4, 8, 16, 1000)}
    for gib, limits in fitted.items():
        assert bytes_of(setup, limits) <= (gib * GIB - setup.weight_bytes) / 2
    assert fitted[4].num_states < fitted[8].num_states < fitted[16].num_states == fitted[1000].num_states
    assert fitted[16].num_states >= 2 * 128 + 2 * 32, "128 conversations, of which 32 run"

    before = psutil.Process().memory_info().rss
    caches = jax.block_until_ready(setup.pools(fitted[8]).new_caches())
    assert psutil.Process().memory_info().rss - before < sum(x.nbytes for x in jax.tree.leaves(caches)) / 10


def test_snapshots_take_no_memory_that_could_not_serve_them(installed):
    assert qwen3_5(enable_prefix_caching=False).fit_pool(16 * GIB).num_states == 2 * 32
    many_blocks = qwen3_5(num_blocks=60_000)
    assert bytes_of(many_blocks, many_blocks.fit_pool(16 * GIB)) + many_blocks.weight_bytes < 16 * GIB
