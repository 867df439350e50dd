"""The layouts of published request traces, which are known by their columns."""

from collections.abc import Set
from typing import NamedTuple


class Layout(NamedTuple):
    """`marks` and `time_column` are column names without case or punctuation."""

    marks: frozenset[str] = frozenset()
    time_column: str = ""
    time_unit: str | None = None
    hash_block_size: int | None = None
    """The number of tokens that each of a request's `hash_ids` stands for."""
    metadata: tuple[str, ...] = ()
    """The trace's other columns, as its authors spell them."""
    counts: tuple[str, ...] = ()
    """Those of them that count something, which a spreadsheet may write as 1,024."""
    lists_failures: bool = False
    """Whether a row with no tokens is a call that failed."""


_BAILIAN = Layout(
    frozenset({"hashids", "chatid"}),
    "timestamp",
    "s",
    hash_block_size=16,
    metadata=("chat_id", "parent_chat_id", "type", "turn"),
)
_MOONCAKE = Layout(frozenset({"hashids"}), "timestamp", "ms", hash_block_size=512)
_BURSTGPT = Layout(
    frozenset({"requesttokens", "responsetokens"}),
    "timestamp",
    "s",
    metadata=("Session ID", "Elapsed time", "Model", "Total tokens", "Log Type"),
    counts=("Total tokens",),
    lists_failures=True,
)
_VIDUR = Layout(frozenset({"numprefilltokens"}), "arrivedat", "s")
# Qwen-Bailian's has all of Mooncake's columns, so it comes first. Azure's has dates, and needs no entry.
_LAYOUTS = (_BAILIAN, _MOONCAKE, _BURSTGPT, _VIDUR)


def layout_of(header: Set[str]) -> Layout:
    """Return the layout of a file with these bare column names, or an empty one if it is no known trace."""
    layout = next((layout for layout in _LAYOUTS if layout.marks <= header), Layout())
    # Whoever renamed the times may have converted them too.
    return layout if layout.time_column in header else layout._replace(time_unit=None)
