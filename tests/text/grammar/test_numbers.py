import json
import math
import random
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator as Validator

EDGES = [
    0,
    5e-324,
    1e-30,
    1e-05,
    0.01,
    0.1,
    0.25,
    0.5,
    1,
    1.25,
    9.99,
    10,
    17,
    100.001,
    2**63 - 1,
    1e16,
    2.5e30,
]


def neighbours(edge):
    """Numbers near an edge, as programs print them and as people write them."""
    floats = [float(edge), math.nextafter(edge, math.inf), math.nextafter(edge, -math.inf), edge * 0.9]
    texts = {repr(number) for number in floats} | {str(int(edge) + step) for step in (-1, 0, 1)}
    if abs(edge) < 1e15:
        texts |= {f"{edge + step:.{digits}f}" for step in (-0.05, 0, 0.05) for digits in (1, 3)}
    texts |= {f"{edge:.2E}"} if abs(edge) > 1e-300 else set()
    return {text for text in texts if len(text.partition(".")[0].lstrip("-")) <= 20}


def test_numbers_are_accepted_exactly_if_they_and_their_mantissas_are_in_range(byte_model):
    edges = sorted({sign * edge for edge in EDGES for sign in (1, -1)})
    for seed in range(120):
        rng = random.Random(seed)
        low, high = sorted(rng.sample(edges, 2))
        lower, upper = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {"type": rng.choice(["number", "number", "integer"])}
        schema |= dict(rng.sample([(lower, low), (upper, high)], rng.randint(1, 2)))
        texts = sorted(set().union(*map(neighbours, [low, high, *rng.sample(edges, 2)])))
        if schema["type"] == "integer":
            schema |= rng.choice([{}, {"multipleOf": 3}]) if max(-low, high) < 1e15 else {}
            texts = [text for text in texts if text.lstrip("-").isdigit()]
            texts = [text for text in texts if "multipleOf" not in schema or abs(int(text)) < 2**53]
        schema["type"] = [schema["type"], "null"]  # Some ranges hold no integer.
        grammar, validator = byte_model.compile("json", json.dumps(schema)), Validator(schema)
        valid = [text for text in texts if validator.is_valid(json.loads(text))]
        accepted = byte_model.accepted(grammar, texts)
        assert set(accepted) <= set(valid), schema
        for text in set(valid) - set(accepted):
            mantissa, _ = text.lower().split("e")
            rounded = Decimal(mantissa) != Decimal(repr(float(mantissa)))
            assert rounded or not validator.is_valid(float(mantissa)), (schema, text)
        for _ in range(2):
            text = byte_model.walk(grammar, rng, limit=50)
            assert validator.is_valid(json.loads(text)), (schema, text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"exclusiveMaximum": 1}, ["0.9", "0.9999999999999999"], ["0." + "9" * 17, "1.0", "1e0"]),
        ({"maximum": 0.25}, ["0.2", "0.250", "0"], ["0.2501", "0.3"]),
        ({"exclusiveMinimum": 0}, ["5e-324", "0.00001"], ["0", "0.0", "-0.0", "1e-999"]),
        (
            {},
            ["9" * 20, "0." + "3" * 20, "12e3", "0.5E-7"],
            ["9" * 21, "0." + "3" * 21, "1e309", "1e-0000001"],
        ),
        ({"minimum": 0, "maximum": 1}, ["1e-05", "0.000025"], ["9.5e-1", "2.5e-05"]),
        ({"minimum": 1e-40, "maximum": 1e-30}, ["2.5e-35"], ["0.0", "2e-30"]),
        ({"minimum": 100}, ["6.02e+23", "1e2"], ["9.9e1"]),
        ({}, ["-0", "1.0"], ["01", "1.", ".5", "+1", "1e", "-"]),
    ],
)
def test_edges_of_numbers(byte_model, schema, good, bad):
    grammar = byte_model.compile("json", json.dumps(schema))
    assert byte_model.accepted(grammar, good + bad) == good
