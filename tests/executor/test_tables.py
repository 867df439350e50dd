"""Long block tables cross to the device unpadded."""

from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.helpers import greedy
from tests.layers.devices import mesh_of
from tests.models.dense_heads import DenseHead, write_dflash, write_eagle3
from tests.models.test_draft_heads import assert_drafts, drafting
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tpullm import Engine
from tpullm.batch.inputs import padded
from tpullm.executor.programs import Compiler, Packed
from tpullm.kernels.backend import XLA
from tpullm.kernels.tables import LiveTables, expand_tables
from tpullm.kernels.xla import XlaAttention

SHAPE = {
    "kernels": "xla",
    "block_size": 1,
    "num_blocks": 20_000,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 2,
}
PROMPTS = [[3, 4, 5], [9]]


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=2**17)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Messages are also padded less, so that short texts outgrow them."""
    monkeypatch.setattr("tpullm.executor.paged.device_of", lambda mesh: SimpleNamespace(platform="gpu"))
    monkeypatch.setattr("tpullm.kernels.tables._SHORT_ROW_BLOCKS", 1)


@pytest.fixture
def sent(monkeypatch):
    """The bytes that each call sends, and its number of tables."""
    calls, with_tables = [], Compiler.with_tables

    def noting(compiler, packed):
        messages = [table.message for table in packed.tables if not table.is_short]
        calls.append((sum(array.nbytes for array in (packed.words, *messages)), len(packed.tables)))
        return with_tables(compiler, packed)

    monkeypatch.setattr(Compiler, "with_tables", noting)
    return calls


@pytest.mark.parametrize("lengths", [[], [0, 3, 2000, 1], [2000] * 5])
def test_the_device_makes_what_the_host_would_have(lengths):
    tables = np.random.default_rng(0).integers(3, size=(len(lengths), 2000), dtype=np.int32)
    tables[np.arange(2000) >= np.array(lengths, int)[:, None]] = 0
    message = LiveTables(tables, (5, 1, 2000)).message
    assert len(message) <= max(32, 4 * (5 + sum(lengths)))
    np.testing.assert_array_equal(expand_tables(message, (5, 1, 2000))[:, 0], padded(tables, 5))


@pytest.mark.parametrize(("length", "is_short"), [(15, True), (16, False)])
def test_tables_cross_with_the_other_inputs_while_they_fit(length, is_short):
    tables, compiler = np.arange(1, 2 * length + 1, dtype=np.int32).reshape(2, -1), Compiler(mesh_of(1), XLA)
    live, after = LiveTables(tables, (2, 50)), np.arange(3, dtype=np.int32)
    packed = compiler.with_tables(Packed.of((live, after)))
    assert live.is_short == is_short and packed.tables[0].any() != is_short
    found, found_after = jax.jit(Packed.unpack)(packed)
    assert found.tolist() == padded(tables, 2, 50).tolist() and found_after.tolist() == after.tolist()


@pytest.mark.slow
def test_a_long_model_sends_little_and_compiles_nothing_as_it_grows(long_llama, sent):
    engine = Engine(long_llama, **SHAPE, skip_tokenizer_init=True, num_scheduler_steps=4)
    outputs = engine.generate(PROMPTS, [greedy(count, logprobs=0, ignore_eos=True) for count in (4, 7)])
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        (completion,) = output.outputs
        dense = dense_logprobs(long_llama, [*prompt, *completion.token_ids])[len(prompt) - 1 : -1]
        assert completion.cumulative_logprob == pytest.approx(dense.max(axis=1).sum(), abs=1e-4)
    short, compiled = max(sent)[0], engine.stats().num_compilations
    assert short < 2048 and {count for _, count in sent} == {1}

    engine.core.model.executor.forward.compiler.warmup_tables()
    engine.generate([[3] * 40], greedy(4, logprobs=0))
    assert max(sent)[0] > short and engine.stats().num_compilations == compiled


@pytest.mark.emulated
def test_the_cuda_kernels_read_tables_that_the_device_padded(long_llama, sent):
    engine = Engine(long_llama, **SHAPE | {"kernels": "cuda"}, skip_tokenizer_init=True)
    (completion,) = engine.generate(PROMPTS[0], greedy(3, logprobs=0, ignore_eos=True))[0].outputs
    dense = dense_logprobs(long_llama, [*PROMPTS[0], *completion.token_ids])[len(PROMPTS[0]) - 1 : -1]
    assert completion.cumulative_logprob == pytest.approx(dense.max(axis=1).sum(), abs=1e-4)
    assert {count for _, count in sent} == {1}


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_draft_head_sends_little_too(long_llama, tmp_path, sent, method):
    head = {"eagle3": write_eagle3, "dflash": write_dflash}[method](tmp_path)
    engine, proposals = drafting(
        long_llama, method, head, **SHAPE, max_model_len=None, skip_tokenizer_init=True
    )
    dense = DenseHead(long_llama, head, Engine(long_llama, skip_tokenizer_init=True, max_model_len=40))
    assert_drafts(
        engine, proposals, dense.eagle3 if method == "eagle3" else partial(dense.dflash, 1, [True, False])
    )
    assert max(sent)[0] < 2048 and any(count for _, count in sent)


def test_a_users_back_end_gets_plain_arrays(long_llama):
    class Mine(XlaAttention):
        pass

    for attention, plain in ((Mine(), True), (XlaAttention(), False)):
        executor = Engine(long_llama, **SHAPE, attention_backend=attention).core.model.executor
        spec = executor.model.layers[0].cache_spec
        metadata = executor.pools.prepare(executor.idle_batch.groups, 0, 2, spec)
        assert all(type(array) is np.ndarray for array in metadata) == plain
