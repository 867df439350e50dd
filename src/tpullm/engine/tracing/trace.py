"""MOVED."""

from tpullm.engine.trace import END, FORMAT, VERSION, Record, Trace, encode, is_trace, load_trace, row_entry  # noqa: F401
