"""The host's side of compression, over entries in NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest

from tpullm import RequestError
from tpullm.batch.compression import KVHistory
from tpullm.batch.interventions import query_site
from tpullm.compression import H2O, TOVA, KeyNorm, KVCompression, SnapKV, StreamingLLM

LENGTH = 200
QUERIES, KEYS = (np.random.default_rng(n).normal(size=(LENGTH, n, 4)).astype(np.float32) for n in (6, 2))


class Entries:
    """One layer, in which a position's slot is its number."""

    def __init__(self):
        self.keys = KEYS.swapaxes(0, 1).copy()

    def read_kv(self, layer, slots):
        return self.keys[:, slots], -self.keys[:, slots]

    def move_kv(self, layer, sources, targets):
        self.keys[:, targets] = np.take_along_axis(self.keys, sources[..., None], axis=1)


def observe(history, start, stop, queries=QUERIES):
    history.observe({query_site(0): queries}, slice(start, stop), start)


def softmax(visible):
    """[heads, queries, keys], under a mask by KV head."""
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", QUERIES, KEYS.repeat(3, 1)))) * visible.repeat(3, 0)
    return weights / weights.sum(axis=2, keepdims=True).clip(1e-30)


def test_scores_are_those_of_dense_attention_across_compressions():
    given = []

    class Both(H2O):
        num_queries = 6

        def keep(self, kv):
            given.append(kv)
            return super().keep(kv)

    history, entries, visible = KVHistory(Both(budget=20), [0]), Entries(), np.ones((2, LENGTH, LENGTH))
    first = start = 0
    for end in (150, 153, 154, 200):
        observe(history, start, end, QUERIES + 1)  # a row that is run again, or whose drafts were wrong
        observe(history, start + 1, end)
        observe(history, start, start + 1)
        observe(history, start + 1, end)
        slots = np.arange(first, end)
        history.apply(entries, history.choose(entries, slots, end), slots)
        kv, sums = given[-1], softmax(visible)[:, :end].sum(axis=1).reshape(2, 3, -1)
        np.testing.assert_array_equal(kv.keys, KEYS[kv.positions, [[0], [1]]])
        np.testing.assert_allclose(
            kv.attention_sums, np.take_along_axis(sums, kv.positions[:, None], 2), 1e-4
        )
        latest = softmax(visible[:, [end - 1]])[:, end - 6 : end].reshape(2, 3, 6, -1)
        np.testing.assert_allclose(
            kv.attention, np.take_along_axis(latest, kv.positions[:, None, None], 3), 1e-4
        )
        for head, kept in enumerate(history.positions[0]):
            visible[head, end:, :end] = np.isin(np.arange(end), kept)
        first, start = end - 20, end


def test_only_the_rows_that_a_method_reads_are_captured():
    def wanted(method):
        return [end for end in (1, 96, 97, 99, 100) if KVHistory(method, [0]).needs_queries(end, 100)]

    assert wanted(KeyNorm(budget=8)) == wanted(StreamingLLM(budget=8)) == []
    assert wanted(TOVA(budget=8)) == [100]
    assert wanted(SnapKV(budget=8, window=4)) == [97, 99, 100]
    assert wanted(H2O(budget=8)) == [1, 96, 97, 99, 100]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError in layer 0"),
        (lambda: None, "must return integers of shape"),
        (lambda: [0, 1], r"must return integers of shape .* got int64 of shape \(2,\)"),
        (lambda: np.eye(2), "must return integers .* got float64"),
        (lambda: [[0, 1], [0, 5]], "must return indices from 0 to 4, got 5"),
        (lambda: [[0, 1], [0, -1]], "must return indices from 0 to 4, got -1"),
        (lambda: [[0, 1], [3, 3]], "returned index 3 twice"),
    ],
)
def test_a_wrong_answer_names_the_method(answer, message):
    @dataclass(frozen=True, kw_only=True)
    class Mine(KVCompression):
        def keep(self, kv):
            return answer()

    with pytest.raises(ValueError, match=f"Mine.keep {message}"):
        KVHistory(Mine(budget=2), [0]).choose(Entries(), np.arange(5), 5)


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        (KeyNorm, {"budget": 0}, "KeyNorm's budget"),
        (TOVA, {"budget": 0.5}, "TOVA's budget"),
        (H2O, {"budget": 8, "every": 0}, "H2O's every"),
        (H2O, {"budget": 8, "start": True}, "H2O's start"),
        (StreamingLLM, {"budget": 3}, "sinks .* at most 3"),
        (SnapKV, {"budget": 32}, "window .* at most 32"),
        (SnapKV, {"budget": 128, "kernel_size": 4}, "kernel_size must be odd"),
    ],
)
def test_wrong_fields_are_refused(method, fields, message):
    with pytest.raises(RequestError, match=message):
        method(**fields)
