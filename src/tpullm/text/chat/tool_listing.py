"""DeepSeek V3.1's chat template shows calls and results, and leaves it to the caller to list the tools."""

import re

from tpullm.text.chat.call_formats import DEEPSEEK_V31, Format

_SYSTEM_PROMPT = re.compile(r"\{\{-?\s*ns\.system_prompt\s*-?\}\}")
# These are the words that the model was trained on, from its model card.
_BEFORE = "\n\n## Tools\nYou have access to the following tools:\n\n"
_AFTER = (
    "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments"
    "<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>\n\nWhere:\n"
    "- `tool_call_name` must be an exact match to one of the available tools\n"
    "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
    "- For multiple tool calls, chain them directly without separators or spaces"
)
_LISTING = (
    "{% if tools %}{{ '" + _BEFORE + "' }}{% for tool in tools %}### {{ tool.function.name }}\n"
    "Description: {{ tool.function.description }}\n\n"
    "Parameters: {{ (tool.function.parameters or {}) | tojson }}\n\n{% endfor %}" + _AFTER + "{% endif %}"
)


def with_tool_listing(chat_template: str, format: Format) -> str:
    """Return that template with the tools after its system prompt, and any other as it is."""
    if format is not DEEPSEEK_V31 or re.search(r"\btools\b", chat_template):
        return chat_template
    return _SYSTEM_PROMPT.sub(lambda found: found[0] + _LISTING, chat_template, count=1)
