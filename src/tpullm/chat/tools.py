"""What a request's tools say of the calls to them."""

from collections.abc import Mapping, Sequence
from typing import Any

from tpullm.chat.messages import Message, function_of
from tpullm.chat.scanner import Malformed, Scanner, whole
from tpullm.errors import RequestError

ANY_TYPE = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_SCHEMAS = 200  # That are looked at for one argument. References may go round.


class Tools:
    def __init__(self, given: Sequence[Message]) -> None:
        """`given` comes from `read_tools`."""
        self.given = given
        functions = (
            function for function in map(function_of, given) if isinstance(function.get("name"), str)
        )
        self.parameters: dict[str, Any] = {
            function["name"]: function.get("parameters") for function in functions
        }

    def typed(self, name: str, arguments: Message, quoted: bool) -> Message:
        """The arguments, with each text that stands for another type of value read as that."""
        schema = self.parameters.get(name)
        return {key: _typed(value, argument_types(schema, key), quoted) for key, value in arguments.items()}


def read_tool_choice(choice: object, tools: Tools | None) -> str | tuple[str]:
    """ "auto", "none", "required", or the name of a tool in a tuple."""
    match choice:
        case None | "auto":
            return "auto"
        case "none":
            return "none"
        case "required" if tools and tools.parameters:
            return "required"
        case "required":
            raise RequestError('tool_choice="required" needs tools, each with a name.')
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if tools and name in tools.parameters:
                return (name,)
            known = list(tools.parameters) if tools else "none"
            raise RequestError(f"tool_choice names {name!r:.80}, and the tools are {known!s:.300}.")
    raise RequestError(
        f'tool_choice is {choice!r:.80}. Give "auto", "none", "required" or '
        '{"type": "function", "function": {"name": ...}}.'
    )


def argument_types(parameters: object, key: str | None) -> frozenset[str]:
    """At least the types that the schema allows for an argument. None stands for an undeclared one."""
    left = _MAX_SCHEMAS

    def types(schema: object) -> frozenset[str]:
        nonlocal left
        left -= 1
        if not isinstance(schema, dict) or left < 0:
            return ANY_TYPE
        match schema:
            case {"type": str(name)}:
                return frozenset([name, "null"] if schema.get("nullable") else [name])
            case {"type": list(names)}:
                return frozenset(map(str, names))
            case {"const": value}:
                return frozenset([_TYPE_OF[type(value)]])
            case {"enum": list(values)}:
                return frozenset(_TYPE_OF[type(value)] for value in values)
            case {"anyOf": list(branches)} | {"oneOf": list(branches)}:
                return frozenset().union(*map(types, branches))
            case {"allOf": [first, *_]}:
                return types(first)
        return types(_target(parameters, schema.get("$ref")))

    match parameters:
        case {"properties": dict(properties)} if key in properties:
            return types(properties[key])
        case {"additionalProperties": others} if "patternProperties" not in parameters:  # type: ignore[operator]
            return types(others)
    return ANY_TYPE


def _target(root: object, reference: object) -> object:
    if not isinstance(reference, str):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, Mapping) else None
    return root


def _typed(value: Any, types: frozenset[str], quoted: bool) -> Any:
    if isinstance(value, list) and "array" not in types:  # The values of a tag that was repeated.
        return [_typed(item, types, quoted) for item in value]
    if not isinstance(value, str) or (quoted and "string" in types):
        return value
    try:
        read: Any = whole(Scanner(value, python=True))
    except Malformed:
        return value
    kind = _TYPE_OF[type(read)]
    if kind != "string" and (kind in types or (kind == "integer" and "number" in types)):
        return read
    if kind == "number" and "integer" in types and read.is_integer():
        return int(read)
    return bool(read) if types == {"boolean"} and read in (0, 1) else value
