"""MOVED."""

from tpullm.text.chat.format_detection import calls_in_content, with_tool_listing  # noqa: F401
