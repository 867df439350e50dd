import datetime
import enum
import itertools
import json
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator as Validator

from tests.sampling.schemas import random_schema
from tests.sampling.walks import Model
from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm.errors import RequestError


@pytest.fixture(scope="module", params=[write_byte_level_tokenizer, write_sentencepiece_tokenizer])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return Model(folder)


def test_generated_schemas_are_enforced_or_refused_by_name(model):
    finished, refused = 0, 0
    for seed in range(250):
        rng = random.Random(seed + model.tokenizer.vocab_size * 1000)
        schema = random_schema(rng)
        source = json.dumps(schema)
        try:
            grammar = model.compile("json", source)
        except RequestError as error:
            keywords = re.findall(r'"(\$?\w{2,})": ', source)
            assert any(f'"{key}"' in str(error) for key in keywords) or "nsatisfiable" in str(error), source
            refused += 1
            continue
        validator = Validator(schema, format_checker=Validator.FORMAT_CHECKER)
        texts = [text for _ in range(4) if (text := model.walk(grammar, rng)) is not None]
        for text in texts:
            assert validator.is_valid(json.loads(text)), (source, text)
        finished += bool(texts)
    assert finished >= 150 and refused >= 25


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9, description="How many are left")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    rival: "Annotated[Cat | Dog, pydantic.Field(discriminator='kind')] | None" = None
    colour: Colour = Colour.RED


class Owner(pydantic.BaseModel):
    """Someone with a pet."""

    model_config = pydantic.ConfigDict(extra="forbid")
    id: uuid.UUID
    born: datetime.date
    seen: datetime.datetime
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[int, bool]
    scores: dict[str, bool]
    friend: "Owner | None" = None


def test_pydantic_reads_what_its_schema_allows(model):
    grammar = model.compile("json", json.dumps(Owner.model_json_schema()))
    rng = random.Random(0)
    owners = [Owner.model_validate_json(text) for _ in range(12) if (text := model.walk(grammar, rng, 900))]
    assert {type(owner.pet) for owner in owners} == {Cat, Dog}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"format": "date"},
            ['"2024-02-29"', '"2000-02-29"', "1"],
            ['"1900-02-29"', '"2023-02-29"', '"0000-01-01"'],
        ),
        (
            {"format": "date-time"},
            ['"2024-12-31T23:59:59Z"'],
            ['"2024-12-31T23:59:60Z"', '"2023-02-29T00:00:00Z"'],
        ),
        ({"type": "integer", "maximum": 2**63 - 1}, ["-5", "123456789012"], [str(2**63)]),
        ({"type": "string", "maxLength": 2**31}, ['"abc"'], ["1"]),
        ({"type": "array"}, ["[1, 2]", "[1,2]", '[{"a": 1}]'], ["[1,  2]", "[ 1]", " []", "[] ", "[\n]"]),
        ({"properties": {"a/b": {"const": 1}}}, ['{"a/b": 1}'], ['{"a\\/b": 2}', '{"\\u0061/b": 2}']),
        (True, ["null", '"x"'], [""]),
    ],
)
def test_edges_of_schemas(model, schema, good, bad):
    grammar = model.compile("json", json.dumps(schema))
    assert [text for text in good + bad if model.accepts(grammar, text)] == good


def test_a_union_with_a_shared_tag_value_stays_refused(model):
    schema = Owner.model_json_schema()
    schema["$defs"]["Dog"]["properties"]["kind"] = {"enum": ["dog", "cat"]}
    with pytest.raises(RequestError, match='"oneOf"'):
        model.compile("json", json.dumps(schema))


def test_a_long_chain_of_references_is_refused_before_it_overflows_the_stack(model):
    def chain(length):
        links = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
        return json.dumps({"$ref": "#/$defs/0", "$defs": links | {str(length): {}}})

    assert model.accepts(model.compile("json", chain(200)), "[[[]]]")
    with pytest.raises(RequestError, match=r"\$ref.*400"):
        model.compile("json", chain(990))


def test_numbers_at_and_around_their_bounds(model):
    edges = [-100, -10.5, -1.5, -1, -0.25, -0.01, 0, 0.05, 0.5, 1, 1.25, 1.5, 9.99, 10, 17, 100.001]
    texts = {
        f"{edge + step:.{digits}f}" for edge in edges for step in (-1e-3, 0, 1e-3) for digits in (0, 1, 3, 20)
    }
    texts |= {"0." + "9" * 20, "1." + "0" * 20 + "1"}
    keywords = itertools.product(["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"])
    for (lower, upper), (low, high) in itertools.product(keywords, itertools.combinations(edges, 2)):
        schema = {"type": "number", lower: low, upper: high}
        grammar, validator = model.compile("json", json.dumps(schema)), Validator(schema)
        accepted = [text for text in texts if model.accepts(grammar, text)]
        assert accepted and not [text for text in accepted if not validator.is_valid(json.loads(text))], (
            schema
        )


def test_json_object_is_any_object(model):
    grammar = model.compile("json_object", "")
    assert all(isinstance(json.loads(text), dict) for text in model.texts(grammar))
    assert model.accepts(grammar, '{"a": [1.5, {"b": null}]}')
