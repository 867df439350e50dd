from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import or_when_thorough
from tpullm.batch.inputs import Ragged
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.xla.attention import XlaAttention, spans_of
from tpullm.kernels.xla.reference import ReferenceAttention
from tpullm.testing import check_attention_backend
from tpullm.testing.attention import AttentionCase, RaggedRow, check_attention_case

SPEC = AttentionSpec(6, 2, 16, 0.25)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.thorough
def test_the_reference_conforms():
    check_attention_backend(ReferenceAttention(), max_examples=5)


@pytest.mark.slow
@or_when_thorough("examples", 2, 10)
def test_xla_conforms(examples):
    check_attention_backend(XlaAttention(), max_examples=examples)


@pytest.mark.slow
def test_long_rows_and_nested_shared_prefixes():
    nested = (
        RaggedRow(400, 1),
        RaggedRow(400, 3, 25),
        RaggedRow(300, 1, 9, poisoned=True),
        RaggedRow(200, 20, 5),
    )
    steps = (nested, (RaggedRow(300, 420), RaggedRow(0, 33), RaggedRow(700, 1)), (RaggedRow(128, 9, 8),) * 7)
    check_attention_case(XlaAttention(), AttentionCase(SPEC, steps))


def test_the_check_fails_for_a_back_end_that_is_off_by_one():
    class Late(ReferenceAttention):
        def prepare(self, *arguments):
            slots, positions, last, *rest = super().prepare(*arguments)
            return slots, positions, np.maximum(last - 1, 0), *rest

    with pytest.raises(AssertionError, match="row 0"):
        check_attention_case(Late(), AttentionCase(SPEC, ((RaggedRow(9, 1),),)))


class Careless(XlaAttention):
    """It leaves out one feature of the contract."""

    def __init__(self, feature):
        object.__setattr__(self, "feature", feature)

    def prepare(self, ragged, num_tokens, spec, paging):
        return super().prepare(ragged, num_tokens, self.without(spec), paging)

    def attend(self, cache, q, k, v, metadata, params, spec, paging):
        out, cache = super().attend(
            cache, q, k, v, metadata, self.without(params), self.without(spec), paging
        )
        return v.repeat(spec.group, axis=1) if self.feature == "attention" else out, cache

    def without(self, settings):
        return replace(settings, **{self.feature: None}) if hasattr(settings, self.feature) else settings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "case"),
    [
        ("attention", "shared blocks"),
        ("window", "a window"),
        ("sinks", "a window and sinks"),
        ("chunk", "a chunk"),
        ("soft_cap", "a chunk and a soft cap"),
        ("k_scale", "bfloat16 and an fp8"),
        ("v_scale", "bfloat16 and an fp8"),
    ],
)
def test_the_shortest_check_fails_for_each_feature_that_is_left_out(feature, case):
    with pytest.raises(AssertionError, match=f"fails with {case}"):
        check_attention_backend(Careless(feature), max_examples=1)


@pytest.mark.slow
@pytest.mark.thorough
def test_an_extension_is_checked_only_if_the_back_end_names_it():
    class Causal(XlaAttention):
        def prepare(self, ragged, *arguments):
            return super().prepare(replace(ragged, ahead=None), *arguments)

    with pytest.raises(AssertionError, match="fails with bidirectional attention"):
        check_attention_backend(Causal(), max_examples=1)
    Causal.extensions = frozenset()
    check_attention_backend(Causal(), max_examples=1)


def test_a_shared_prefix_is_read_once():
    tables = np.array(
        [[*range(8), 20], [*range(8), 21], [*range(4), *range(30, 35)], [*range(40, 49)]], np.int32
    )
    spans = spans_of(Ragged.of([130] * 4, [1] * 4, tables, 16), SPEC, 16, share=True)
    assert [(list(span.queries), span.start, span.stop) for span in spans] == [
        ([0, 1, 2], 0, 64),
        ([0, 1], 64, 128),
        ([0], 128, 131),
        ([1], 128, 131),
        ([2], 64, 131),
        ([3], 0, 131),
    ]
