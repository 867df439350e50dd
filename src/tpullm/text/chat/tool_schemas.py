"""What a tool's schema means. Grammars and the reader of calls both go by what this returns."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from tpullm.errors import RequestError

Schema = dict[str, Any]  # JSON data.

MAX_DEPTH = 32
MAX_PATTERN_SIZE = 20_000

_HOLD_SCHEMAS = (
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "items", "prefixItems", "contains"),
    *("unevaluatedItems", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_MAY_ADD_ARGUMENTS = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"),
    *("allOf", "anyOf", "oneOf", "if", "dependentSchemas", "$ref"),
}
_ESCAPE_OR_CLASS = r"\\.|\[\^?\]?(?:\\.|\[:\^?\w+:\]|[^\\\]])*+\]?"
_PATTERN_ITEM = re.compile(rf"{_ESCAPE_OR_CLASS}|\{{(\d+)(?:,\d*)?\}}[?+]?|[*+?][?+]?|.", re.DOTALL)


def arguments_schema(name: str, parameters: object) -> Schema:
    """Return the checked JSON Schema 2020-12 of a tool's arguments, or raise RequestError."""
    try:
        return _arguments_schema(json.dumps(parameters, allow_nan=False))
    except SchemaError as error:
        problem = f"at {error.json_path:.200}, {error.message:.300}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise RequestError(f"The tool {name!r:.80} has an invalid schema: {problem}. Correct its parameters.")


@functools.lru_cache(maxsize=1024)  # A check takes milliseconds, and most requests bring the same tools.
def _arguments_schema(text: str) -> Schema:
    schema = json.loads(text)
    if schema is None or schema == {}:
        schema = {"properties": {}}
    if not isinstance(schema, dict):
        raise ValueError(f"it is {schema!r:.80}, not a dict")
    _upgrade_and_check(schema)
    if "object" not in schema.get("type", "object"):
        raise ValueError(f'its type is {schema["type"]!r}, and arguments are an "object"')
    for key in schema.keys() - {*Draft202012Validator.VALIDATORS, *_HOLD_SCHEMAS, *_HOLD_NAMED_SCHEMAS}:
        if "properties" not in schema and isinstance(schema[key], dict) and "type" in schema[key]:
            raise ValueError(f'{key!r:.80} is not a keyword, and arguments belong under "properties"')
    schema["type"] = "object"
    # A function takes the arguments that it declares and no others, unless its schema says more.
    if "properties" in schema and not _MAY_ADD_ARGUMENTS & schema.keys():
        schema["additionalProperties"] = not schema["properties"].keys() >= set(schema.get("required", ()))
    return schema


def _upgrade_and_check(root: Schema) -> None:
    """Upgrade and check a schema, and the target of each reference, which may be under any key."""
    schemas = _checked(root)
    seen = set(map(id, schemas))
    # The registry has this schema alone, and no means to fetch another.
    resolver = Registry().with_resource("", DRAFT202012.create_resource(root)).crawl().resolver()
    for schema in schemas:  # The list grows.
        for pattern in (schema.get("pattern", ""), *schema.get("patternProperties", ())):
            compile_pattern(pattern)
        for reference in (schema[key] for key in ("$ref", "$dynamicRef") if key in schema):
            try:
                target = resolver.lookup(reference).contents
            except (Unresolvable, ValueError, TypeError):
                raise ValueError(
                    f"the reference {reference!r:.80} leads to nothing inside it, and none is fetched"
                ) from None
            new_schemas = [] if id(target) in seen else _checked(target)
            schemas += new_schemas
            seen.update(map(id, new_schemas))
    # jsonschema would run these patterns itself, with no limit on their time.
    if {"unevaluatedProperties", "patternProperties"} <= {key for schema in schemas for key in schema}:
        raise ValueError('"unevaluatedProperties" cannot be checked beside "patternProperties"')


def _checked(top: Any) -> list[Schema]:
    """Return the schema and those inside it, upgraded. Raises SchemaError."""
    schemas = list(_upgraded(top, depth=0))
    Draft202012Validator.check_schema(top, format_checker=FormatChecker(()))
    return schemas


def _upgraded(schema: object, depth: int) -> Iterator[Schema]:
    """Yield the schema and those inside it, each rewritten in place. What is malformed is left as it is."""
    if not isinstance(schema, dict):
        return
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    _upgrade(schema)
    yield schema
    inner: list[object] = []
    for key, value in schema.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            inner += value.values()
        elif key in _HOLD_SCHEMAS:
            inner += value if isinstance(value, list) else [value]
    for child in inner:
        yield from _upgraded(child, depth + 1)


def _upgrade(schema: Schema) -> None:
    """Rewrite the keywords of OpenAPI and of older drafts, in which many tools come, as those of 2020-12."""
    unset = [key for key, value in schema.items() if value is None and key not in ("const", "default")]
    for key in ("$schema", "$id", *unset):
        schema.pop(key, None)
    if schema.pop("nullable", False) is True:
        if isinstance(schema.get("type"), str):
            schema["type"] = [schema["type"]]
        for key, null in (("type", "null"), ("enum", None)):
            if isinstance(schema.get(key), list) and null not in schema[key]:
                schema[key].append(null)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items") or [schema.get("additionalItems", True)]
        schema["items"] = schema.pop("additionalItems", True)
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/items/(?=\d+(?:/|$))", "/prefixItems/", schema["$ref"])
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), dict):
        schema["dependentSchemas"] = {
            name: {"required": needed} if isinstance(needed, list) else needed
            for name, needed in schema.pop("dependencies").items()
        }


@functools.lru_cache(maxsize=128)
def compile_pattern(source: str) -> regex.Pattern[str]:
    """Compile a schema's pattern with `regex`, whose searches can have a time limit. Raises ValueError."""
    plain = source
    if source.startswith("(?x)"):
        plain = re.sub(rf"(?s)({_ESCAPE_OR_CLASS})|#[^\n]*|\s", r"\1", source.removeprefix("(?x)"))
    # These change how the rest is read, so that its size could not be told.
    if re.search(r"\(\?(?:#|[a-zA-Z0-9-]*[xV])", plain):
        raise ValueError(f"the pattern {source!r:.80} has a comment or a flag that needs (?x) at its start")
    if _unrolled_size(plain) > MAX_PATTERN_SIZE:
        raise ValueError(f"the pattern {source!r:.80} repeats more than {MAX_PATTERN_SIZE:,} items")
    try:
        return regex.compile(plain, cache_pattern=False)
    except (regex.error, OverflowError) as error:
        raise ValueError(f"the pattern {source!r:.80} is not a regular expression ({error})") from None


def _unrolled_size(pattern: str) -> int:
    """Count a pattern's items as `regex` compiles them, with a copy for each repetition that is required."""
    groups, last = [0], 0  # The size so far of each open group, and that of the item before.
    for item in _PATTERN_ITEM.finditer(pattern):
        if item[0] == "(":
            groups.append(0)
            added = last = 0
        elif item[0] == ")" and groups[1:]:
            added = last = groups.pop() + 1
        elif item[1] or item[0][0] in "*+?":
            copies = int(item[1]) if item[1] else item[0].startswith("+")
            added = min(last * copies, MAX_PATTERN_SIZE + 1)
        else:
            added = last = 1
        groups[-1] += added
    return sum(groups)
