"""Show a message's calls to a chat template that reads only content."""

import json

from tpullm.text.chat.call_formats import Syntax, json_syntax
from tpullm.text.chat.messages import Message, function_of


def calls_in_content(message: Message, syntax: Syntax | None) -> Message:
    """For a template such as SmolLM3's, which asks for Hermes' calls and shows them only as content."""
    if syntax != json_syntax("<tool_call>", "</tool_call>") or "tool_calls" not in message:
        return message
    if not isinstance(content := message.get("content", ""), str):
        return message
    functions = map(function_of, message["tool_calls"])
    calls = (
        json.dumps({key: f.get(key) for key in ("name", "arguments")}, ensure_ascii=False) for f in functions
    )
    texts = [content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, texts))}
