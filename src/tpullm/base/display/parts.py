"""MOVED."""

from tpullm.base.display import (  # noqa: F401
    BlockMap,
    Cells,
    Owner,
    Panel,
    Share,
    Table,
    Token,
    clipped,
    counted,
    passages,
    spelt_ids,
    table,
)
