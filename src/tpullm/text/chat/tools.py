"""Read a request's tools and its choice among them."""

from collections.abc import Mapping, Sequence
from typing import Self

from tpullm.errors import RequestError
from tpullm.text.chat.messages import Message, as_json

_EXAMPLE = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
# OpenAI's, MCP's, Anthropic's, and Gemini's two.
_SCHEMA_KEYS = ("parameters", "inputSchema", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_RESULT_KEYS = ("return", "response")  # Some templates show what a tool returns.
_OTHER_DATA = {
    *_RESULT_KEYS,
    *("returns", "outputSchema", "output_schema", "responseJsonSchema", "response_json_schema"),
    *("annotations", "_meta", "meta", "metadata", "icons", "execution"),
    *("cache_control", "input_examples", "allowed_callers", "examples", "tags"),
}
"""The keys that hold dicts or lists which say nothing of a tool's arguments."""


class Tools:
    def __init__(self, definitions: Sequence[Message]) -> None:
        """Check the schemas of tools that `read_tools` returned, or raise RequestError."""
        from tpullm.text.chat.tool_schemas import arguments_schema  # jsonschema is slow to import.

        self.definitions = definitions
        self.schemas: dict[str, Message] = {}
        """The JSON Schema that each tool's arguments must fit, by its name. Requests share them."""
        for function in (tool["function"] for tool in definitions if "function" in tool):
            name = function["name"]
            schema = arguments_schema(name, function.get("parameters"))
            if self.schemas.setdefault(name, schema) != schema:
                raise RequestError(f"Two different tools are named {name!r:.80}. Rename one.")

    @classmethod
    def of(cls, tools: object) -> Self | None:
        """Check a user's list of tools. None or an empty list gives None."""
        definitions = read_tools(tools)
        return cls(definitions) if definitions else None


def read_tools(tools: object) -> list[Message] | None:
    """Copy the tools into the form that templates expect. Templates take even [] for tools, so it is None."""
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list of JSON-schema dicts, not {type(tools).__name__}.")
    return [_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)] or None


def _read_tool(definition: object, where: str) -> Message:
    if not isinstance(definition, Mapping):
        kind = type(definition).__name__
        raise RequestError(f"{where} is a {kind}. Describe it with a dict such as {_EXAMPLE}.")
    tool: Message = as_json(dict(definition), where)
    match tool:
        case {"function": {"name": str(name)} as function, **others} if name:
            _refuse_ignored(others, where, has_schema=True)
            return tool | {"function": _with_parameters(function, f"{where}['function']")}
        case {"name": str(name)} if name and "function" not in tool:
            function = _with_parameters(tool, where)
            if tool.get("type") not in (None, "function") and "parameters" not in function:
                raise RequestError(
                    f"{where} is of type {tool['type']!r:.80}, whose arguments only its provider knows. "
                    f"Describe them, as in {_EXAMPLE}."
                )
            kept = {key: function[key] for key in _RESULT_KEYS if function.get(key)}
            # Many templates fail on a tool that lacks a description or parameters.
            parameters = function.get("parameters") or {"type": "object", "properties": {}}
            described = {"name": name, "description": tool.get("description") or "", "parameters": parameters}
            return {"type": "function", "function": described | kept}
        case {"type": str(kind)} if kind != "function" and "function" not in tool:
            # A tool that is built into the model, such as a code interpreter, is the template's business.
            _refuse_ignored(tool, where, has_schema=True)
            return tool
    raise RequestError(f"{where} has no name, and its keys are {list(tool)!s:.200}. Give {_EXAMPLE}.")


def _with_parameters(function: Message, where: str) -> Message:
    """Return the function with its schema under "parameters", whichever key it had."""
    keys = [key for key in _SCHEMA_KEYS if function.get(key) is not None]
    if any(function[key] != function[keys[0]] for key in keys):
        raise RequestError(f"{where} has different schemas under {keys}. Keep one.")
    others = {key: value for key, value in function.items() if key not in keys}
    _refuse_ignored(others, where, has_schema=bool(keys))
    return function if keys in ([], ["parameters"]) else others | {"parameters": function[keys[0]]}


def _refuse_ignored(fields: Message, where: str, has_schema: bool) -> None:
    """Refuse what looks like a schema. In a tool that has none, any data that is not known may be one."""
    for key, value in fields.items():
        if key in _OTHER_DATA or not value:
            continue
        is_schema = isinstance(value, dict) and ("properties" in value or value.get("type") == "object")
        is_misplaced = key in (*_SCHEMA_KEYS, "properties", "required")
        if is_schema or is_misplaced or (not has_schema and isinstance(value, dict | list)):
            raise RequestError(
                f"{where} has {key!r:.80}, which would be ignored. Describe its arguments with a JSON Schema "
                f'under "parameters", as in {_EXAMPLE}.'
            )


def read_tool_choice(choice: object, tools: Tools | None) -> str | tuple[str]:
    """Return "auto", "none", "required", or a tool's name in a tuple. With no tools there is no call."""
    match choice:
        case None | "auto":
            return "auto" if tools else "none"
        case "none":
            return "none"
        case "required" if tools and tools.schemas:
            return "required"
        case "required":
            raise RequestError('tool_choice="required" needs tools, each with a name.')
        case {"function": {"name": str(name)}} | {"name": str(name)}:  # A tool itself has one of these forms.
            if tools and name in tools.schemas:
                return (name,)
            known = list(tools.schemas) if tools else "none"
            raise RequestError(f"tool_choice names {name!r:.80}, and the tools are {known!s:.300}.")
    raise RequestError(
        f'tool_choice is {choice!r:.80}. Give "auto", "none", "required" or '
        '{"type": "function", "function": {"name": ...}}.'
    )
