"""Random JSON schemas, with keywords that tpullm enforces and keywords that it refuses."""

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
]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
UNSUPPORTED = {
    "uniqueItems": True,
    "contains": {"const": 1},
    "not": {"type": "string"},
    "if": {"type": "string"},
    "propertyNames": {"maxLength": 1},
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
    return schema | _some(rng, 0.1, title="T", description="D", default=3, examples=[{"not": 1}])


def _some(rng, chance, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < chance}


def _string(rng, depth):
    shape = rng.choice([{}, {"pattern": rng.choice(PATTERNS)}, {"format": rng.choice(FORMATS)}])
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
        0.08,
        minProperties=rng.randint(1, 2),
        maxProperties=rng.randint(1, 3),
        patternProperties={"^n[a-z]*$": _schema(rng, 0)},
    )


def _combination(rng, depth):
    kind = rng.choice([_string, _number, _object, _array])
    if rng.random() < 0.4:
        return {"allOf": [kind(rng, 1), kind(rng, 1)]}
    return {rng.choice(["anyOf", "oneOf"]): [_schema(rng, depth - 1), _schema(rng, depth - 1)]}
