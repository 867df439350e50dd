"""Make up for chat templates that do not list the tools, or do not show a message's calls."""

import json
import re

from tpullm.text.chat.call_formats import DEEPSEEK_V31, CallSyntax, ReplyFormat, json_syntax
from tpullm.text.chat.messages import Message, function_of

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


def with_tool_listing(chat_template: str, format: ReplyFormat) -> str:
    """Add the tools after the system prompt of DeepSeek V3.1's template. Any other stays as it is."""
    if format is not DEEPSEEK_V31 or re.search(r"\btools\b", chat_template):
        return chat_template
    return _SYSTEM_PROMPT.sub(lambda match: match[0] + _LISTING, chat_template, count=1)


def calls_in_content(message: Message, syntax: CallSyntax | None) -> Message:
    """Write Hermes' calls into the content, for a template such as SmolLM3's that shows nothing else."""
    if syntax != json_syntax("<tool_call>", "</tool_call>") or "tool_calls" not in message:
        return message
    if not isinstance(content := message.get("content", ""), str):
        return message
    texts = [content]
    for function in map(function_of, message["tool_calls"]):
        call = {"name": function.get("name"), "arguments": function.get("arguments")}
        texts.append(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>")
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}
