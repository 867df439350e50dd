"""Random JSON schemas, with keywords that tpullm enforces and keywords that it refuses."""

import itertools
import json
import math
import random

NAMES = ["a", "name", "id", "é", 'q"uote', "a/b", "title", "type", "x y", "not", "tab\t"]
CONSTANTS = [None, True, False, 0, 1, -7, 2.5, "", "yes", "日本", "</s>", 'a"\\\n', [1, "x"], {"k": [None]}]
PATTERNS = [
    r"^[a-c]{2,4}$",
    r"^\d{3}-\w$",
    "ab",
    r"^(x|yz)+$",
    r"^\D\W\S$",
    r"^[^\d\s]{1,3}$",
    r'^["\\]$',
    "^.$",
    '^[^"]*$',
    r"^[^\\]+$",
    r"^[\w\W]{2}",
]
KEY_PATTERNS = ["^n[a-z]*$", "a", "^i|e$", "(^x )|(^.$)"]
FORMATS = {
    "date": "2024-02-29",
    "time": "23:59:59.5+01:00",
    "date-time": "1999-12-31T00:00:00Z",
    "duration": "P1DT2H",
    "email": "a.b@c.example",
    "hostname": "c.example",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uri": "https://c.example/a?b#c",
    "uuid": "01234567-89ab-cdef-0123-456789abcdef",
}
STRINGS = ["", "a", "ab", "cab", "123-x", "xyzx", "a-b", '"', "\\", 'say "a"', "a\tb", "é", "éé", "x" * 41]
NUMBERS = [-101, -30, -1.25, -1, -0.2, 0, 0.001, 0.2, 0.9, 1, 2, 3, 6, 17.25, 18, 30, 99.95, 100, 12344.5]
UNSUPPORTED = {
    "uniqueItems": True,
    "contains": {"const": 1},
    "not": {"type": "string"},
    "if": {"type": "string"},
    "dependentRequired": {"a": ["id"]},
    "dependentSchemas": {"a": False},
    "unevaluatedProperties": False,
    "unevaluatedItems": False,
    "multipleOf": 0.1,
    "format": "regex",
    "pattern": "^(?!a).$",
    "minlength": 3,
}


def random_schema(rng: random.Random) -> dict:
    schema = _schema(rng, depth=2)
    tree = {"type": "object", "properties": {"v": _number(rng, 0), "next": {"$ref": "#/$defs/tree"}}}
    return schema | {"$defs": {"leaf": _string(rng, 0), "tree": tree | {"additionalProperties": False}}}


def _schema(rng, depth):
    kinds = [_string, _number, _constant] + [_array, _object, _object, _combination] * bool(depth)
    schema = rng.choice(kinds)(rng, depth)
    if rng.random() < 0.07:
        schema.update([rng.choice(list(UNSUPPORTED.items()))])
    return schema | _some(rng, 0.1, title="T", description="D", default=3, examples=[{"not": 1}], unit="kg")


def _some(rng, chance, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < chance}


def _string(rng, depth):
    shape = rng.choice([{}, {"pattern": rng.choice(PATTERNS)}, {"format": rng.choice(list(FORMATS))}])
    return (
        {"type": "string"}
        | shape
        | _some(rng, 0.25, minLength=rng.randint(0, 3), maxLength=rng.randint(2, 40))
    )


def _number(rng, depth):
    low = rng.choice([-100, -1.5, -0.25, 0, 0.001, 1, 17, 99.9])
    high = low + rng.choice([0, 0.5, 1, 10, 12345])
    bounds = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): high,
    }
    kind = rng.choice(["integer", "number", ["integer", "null"]])
    return {"type": kind} | _some(rng, 0.6, **bounds) | _some(rng, 0.2, multipleOf=rng.choice([2, 3, 10]))


def _constant(rng, depth):
    return rng.choice(
        [
            {"const": rng.choice(CONSTANTS)},
            {"enum": rng.sample(CONSTANTS, 4)} | _some(rng, 0.3, type="string", minimum=1, minLength=2),
            {"type": rng.choice(["boolean", "null"])},
            {"$ref": "#/$defs/leaf"} | _some(rng, 0.3, maxLength=36),
            {"$ref": "#/$defs/tree"},
        ]
    )


def _array(rng, depth):
    prefix = [_schema(rng, depth - 1) for _ in range(2)]
    sizes = _some(rng, 0.5, minItems=rng.randint(0, 3), maxItems=rng.randint(2, 4))
    return {"type": "array", "items": _schema(rng, depth - 1)} | sizes | _some(rng, 0.3, prefixItems=prefix)


def _object(rng, depth):
    names = rng.sample(NAMES, rng.randint(0, 3))
    return {
        "type": "object",
        "properties": {name: _schema(rng, depth - 1) for name in names},
        "required": [name for name in [*names, "extra"] if rng.random() < (0.6 if name in names else 0.05)],
        "additionalProperties": rng.choice([False, False, True, _schema(rng, 0)]),
    } | _some(
        rng,
        0.15,
        minProperties=rng.randint(1, 2),
        maxProperties=rng.randint(1, 3),
        patternProperties={pattern: _schema(rng, 0) for pattern in rng.sample(KEY_PATTERNS, 2)},
        propertyNames=rng.choice([{"maxLength": 2}, {"enum": NAMES[:6]}, {"pattern": KEY_PATTERNS[2]}]),
    )


def _combination(rng, depth):
    kind = rng.choice([_string, _number, _object, _array])
    if rng.random() < 0.4:
        return {"allOf": [kind(rng, 1), kind(rng, 1)]}
    return {rng.choice(["anyOf", "oneOf"]): [_schema(rng, depth - 1), _schema(rng, depth - 1)]}


def random_value(rng, schema, root, depth=3):
    """A value that is roughly of the schema's shape, and often not valid."""
    if not isinstance(schema, dict) or not depth or rng.random() < 0.05:
        return rng.choice([*CONSTANTS, *NUMBERS[:3]])
    if "$ref" in schema:
        return random_value(rng, root["$defs"][schema["$ref"].rpartition("/")[2]], root, depth)
    if branches := schema.get("allOf") or schema.get("anyOf") or schema.get("oneOf"):
        return random_value(rng, rng.choice(branches), root, depth)
    match schema.get("type"):
        case _ if "const" in schema or "enum" in schema:
            return rng.choice(schema.get("enum", [schema.get("const")]))
        case "string":
            return FORMATS.get(schema.get("format")) or rng.choice(STRINGS)
        case "array":
            items = [*schema.get("prefixItems", ()), *[schema["items"]] * 5][: rng.randint(0, 5)]
            return [random_value(rng, item, root, depth - 1) for item in items]
        case "object":
            names = [name for name in schema["properties"] if rng.random() < 0.8]
            names += [name for name in ("extra", "name", "a") if rng.random() < 0.2]
            inner = {name: schema["properties"].get(name, schema["additionalProperties"]) for name in names}
            return {name: random_value(rng, item, root, depth - 1) for name, item in inner.items()}
    return rng.choice([*NUMBERS, None, True])


def spellings(value):
    """The value as JSON, with the keys of its objects in every order."""
    if isinstance(value, list):
        return [f"[{', '.join(items)}]" for items in itertools.product(*map(spellings, value))]
    if isinstance(value, dict):
        members = [[f"{spellings(key)[0]}:{text}" for text in spellings(item)] for key, item in value.items()]
        orders = (order for chosen in itertools.product(*members) for order in itertools.permutations(chosen))
        return ["{" + ",".join(order) + "}" for order in orders]
    return [json.dumps(value, ensure_ascii=False)]


def count_spellings(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    orders = math.factorial(len(value)) if isinstance(value, dict) else 1
    return orders * math.prod(map(count_spellings, inner))
