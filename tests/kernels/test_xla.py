import numpy as np
import pytest

from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.reference import ReferenceAttention
from tpullm.kernels.spans import spans_of
from tpullm.kernels.xla import XlaAttention
from tpullm.ragged import Ragged
from tpullm.testing import check_attention_backend
from tpullm.testing.attention import AttentionCase, RaggedRow, check_attention_case

SPEC = AttentionSpec(6, 2, 16, 0.25)


@pytest.mark.once
@pytest.mark.optimized
def test_the_reference_conforms():
    check_attention_backend(ReferenceAttention(), max_examples=5)


def test_xla_conforms():
    check_attention_backend(XlaAttention(), max_examples=10)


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
            slots, positions, *rest = super().prepare(*arguments)
            return slots, np.maximum(positions - 1, 0), *rest

    with pytest.raises(AssertionError, match="row 0"):
        check_attention_case(Late(), AttentionCase(SPEC, ((RaggedRow(9, 1),),)))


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
