"""Declare tools in TypeScript, as Kimi K2.5 was trained to see them.

Its tokenizer's own code writes this text, and passes it to the chat template as `tools_ts_str`.
"""

import json
from collections.abc import Sequence
from typing import Any

from tpullm.text.chat.messages import Message

_INDENT = "  "
_NUMBERS = ("maximum", "minimum")
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "array": ("maxItems", "minItems"),
    **dict.fromkeys(("number", "integer"), _NUMBERS),
}
"""The keywords that a comment shows, by type."""
_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}


def tool_variables(tools: Sequence[Message]) -> dict[str, object]:
    """Return the template's variables. Without `tools_ts_str`, it lists the tools as JSON."""
    in_order = json.loads(json.dumps(tools, sort_keys=True))
    try:
        functions = "\n".join(_Declaration().function(tool["function"]) for tool in in_order)
    except (LookupError, TypeError, AttributeError, RecursionError):
        # A schema has no such form, as with a bare "oneOf". The model's own code then leaves it out too.
        return {"tools": in_order}
    declared = f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"
    return {"tools": in_order, "tools_ts_str": declared}


class _Declaration:
    """Writes one function, after the interfaces that its parameters refer to."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._refers_to_itself = False

    def function(self, function: Message) -> str:
        schema, lines = function.get("parameters") or {}, []
        parameters = self._object(schema, "")
        if self._refers_to_itself:
            members = [self._member(schema, name, _INDENT) for name in schema.get("properties", ())]
            lines.append(f"interface parameters {_braced(members, '')}\n")
            parameters = "parameters"
        for name, defined in list(self._definitions.items()):
            description = _comment(defined.get("description"), "")
            lines.append(f"{description}interface {name} {self._type(defined, '')}\n")
        lines.append(_comment(function.get("description"), ""))
        return f"{''.join(lines)}type {function['name']} = (_: {parameters}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case {"$ref": "#"}:
                self._refers_to_itself = True
                return "parameters"
            case {"$ref": str(reference)}:
                name = reference.removeprefix("#/$defs/")
                if name not in self._definitions:
                    raise LookupError(reference)
                return name
            case {"anyOf": branches}:
                return " | ".join(self._type(branch, indent) for branch in branches)
            case {"enum": values}:
                return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
            case {"type": list(names)}:
                return " | ".join(_NAMES.get(name, str(name)) for name in names)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                item, inner = schema.get("items") or {}, indent + _INDENT
                if notes := _notes(item, inner):
                    return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
                return f"Array<{self._type(item, indent)}>"
            case {"type": str(name)}:
                return _NAMES.get(name, name)
            case bool():
                return "any" if schema else "null"
        if schema:
            raise LookupError("type")
        return "any"

    def _object(self, schema: Message, indent: str) -> str:
        self._definitions |= schema.get("$defs", {})
        inner, required = indent + _INDENT, schema.get("required", ())
        names = sorted(schema.get("properties", ()), key=lambda name: name not in required)
        members = [self._member(schema, name, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            members.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(members, indent)

    def _member(self, parent: Message, name: str, indent: str) -> str:
        schema = parent["properties"][name]
        notes = _notes(schema, indent)
        if isinstance(schema, dict) and (default := schema.get("default")) is not None:
            shown = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            notes += f"{indent}// Default: {shown}\n"
        optional = "" if name in parent.get("required", ()) else "?"
        return f"{notes}{indent}{name}{optional}: {self._type(schema, indent)}"


def _braced(members: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _notes(schema: Any, indent: str) -> str:
    """Return the comments for a schema's description and its bounds."""
    if not isinstance(schema, dict):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keywords = _BOUNDS.get(schema["type"], ()) if is_plain else ()
    bounds = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {bounds}\n" if bounds else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
