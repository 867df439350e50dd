"""MOVED."""

from tpullm.text.grammar.compiler import is_answer, request_grammar  # noqa: F401
