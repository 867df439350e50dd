"""Reasoning across a JSON Schema's references, which llguidance does not look through."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any] | bool


def endless_targets(targets: set[str], schemas: Mapping[str, Schema]) -> set[str]:
    """The targets that can only be met by meeting one of them again, so that output would never end."""
    endless = set(targets)
    while True:
        count = len(endless)
        for target in [path for path in schemas if path in endless]:
            if _can_end(schemas[target], endless):
                endless.remove(target)
        if len(endless) == count:
            return endless


def _can_end(schema: Schema, endless: set[str]) -> bool:
    if isinstance(schema, bool):
        return True
    return (
        unquote(schema.get("$ref", "")) not in endless
        and all(_can_end(part, endless) for part in _mandatory_parts(schema))
        and all(
            any(_can_end(part, endless) for part in schema.get(key, [True])) for key in ("anyOf", "oneOf")
        )
    )


def _mandatory_parts(schema: dict[str, Any]) -> Iterator[Schema]:
    yield from schema.get("allOf", ())
    if schema.get("type") in ("object", ["object"]):
        other = schema.get("additionalProperties", True) if "patternProperties" not in schema else True
        yield from (schema.get("properties", {}).get(name, other) for name in schema.get("required", ()))
    if schema.get("type") in ("array", ["array"]):
        yield from [*schema.get("prefixItems", ()), schema.get("items", True)][: schema.get("minItems", 0)]


def open_tagged_unions(root: dict[str, Any], schemas: Mapping[str, Schema]) -> None:
    """Turn each "oneOf" whose branches differ in a tag, as Pydantic's do, into an equally strict "anyOf"."""
    tagged: dict[str, Schema] = {}
    for union in schemas.values():
        if isinstance(union, bool) or "oneOf" not in union or "anyOf" in union:
            continue
        targets = [_referent(branch, schemas) for branch in union["oneOf"]]
        tag = _find_tag(targets)
        if tag is None:
            continue
        union["anyOf"] = union.pop("oneOf")
        for index, target in enumerate(targets):
            if tag not in (required := target.get("required", [])):
                # Without its tag a value could match two branches. The target's other uses stay as they are.
                name = f"tpullm-tagged-{len(tagged)}"
                tagged[name] = target | {"required": [*required, tag]}
                union["anyOf"][index] = {"$ref": f"#/$defs/{name}"}
    if tagged:
        root["$defs"] = root.get("$defs", {}) | tagged


def _referent(schema: Schema, schemas: Mapping[str, Schema]) -> dict[str, Any]:
    if isinstance(schema, dict) and schema.keys() == {"$ref"}:
        schema = schemas[unquote(schema["$ref"])]
    return schema if isinstance(schema, dict) else {}


def _find_tag(branches: list[dict[str, Any]]) -> str | None:
    """A property for which no two branches allow the same value."""
    if any(branch.get("type") != "object" for branch in branches):
        return None
    for name in branches[0].get("properties", {}):
        choices = [_tag_values(branch.get("properties", {}).get(name, True)) for branch in branches]
        if all(choices) and len(set().union(*choices)) == sum(map(len, choices)):
            return name
    return None


def _tag_values(schema: Schema) -> set[object]:
    if isinstance(schema, bool):
        return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return set() if any(isinstance(value, dict | list) for value in values) else set(values)
