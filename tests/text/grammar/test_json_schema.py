import datetime
import enum
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator as Validator
from jsonschema import FormatChecker

from tests.text.grammar.schemas import FORMATS, count_spellings, random_schema, random_value, spellings
from tests.text.grammar.walks import Model
from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm.errors import RequestError

ANNOTATIONS = """$schema $id $anchor $comment title description default examples example deprecated readOnly
    writeOnly discriminator contentEncoding contentMediaType contentSchema enumNames propertyOrdering x-a"""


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


def test_values_are_accepted_exactly_if_jsonschema_takes_them(byte_model):
    formats = FormatChecker([])
    for name, text in FORMATS.items():
        formats.checks(name)(lambda value, text=text: not isinstance(value, str) or value == text)
    verdicts = []
    for seed in range(150):
        rng = random.Random(seed)
        schema = random_schema(rng)
        values = [random_value(rng, schema, schema) for _ in range(12)]
        validator = Validator(schema, format_checker=formats)
        try:
            grammar = byte_model.compile("json", json.dumps(schema))
        except RequestError as error:
            assert "unsatisfiable" not in str(error) or not any(map(validator.is_valid, values)), schema
            continue
        for value in values:
            # Only Python's $ matches before a last line break.
            if count_spellings(value) < 50 and '\\n"' not in json.dumps(value):
                verdicts.append(bool(byte_model.accepted(grammar, spellings(value))))
                if verdicts[-1] != validator.is_valid(value):
                    # Only the one sample of each format is known to be valid.
                    assert verdicts[-1] and Validator(schema).is_valid(value), (schema, value)
    assert verdicts.count(True) > 300 and verdicts.count(False) > 300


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


class Tabby(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["tabby"] = "tabby"


class Ginger(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    coat: Literal["ginger"]


class Fish(pydantic.BaseModel, extra="forbid"):
    kind: Literal["fish", "eel"] = "fish"


AnyCat = Annotated[Tabby | Ginger, pydantic.Field(discriminator="coat")]


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (pydantic.UUID4, [uuid.UUID(int=2**127, version=4)]),
        (pathlib.Path, [pathlib.Path("/tmp/é")]),
        (bytes, [b"a\n"]),
        (pydantic.Base64Bytes, [b"", b"a", b"ab", b"abc\xff"]),
        (pydantic.IPvAnyAddress, ["192.0.2.1", "::1"]),
        (dict[Colour, bool], [{}, {Colour.BLUE: True, Colour.RED: False}]),
        (dict[datetime.date, bool], [{datetime.date(2024, 2, 29): True}]),
        (dict[Literal["a", 'q"'], bool], [{'q"': True}]),
        (
            Annotated[AnyCat | Fish, pydantic.Field(discriminator="kind")],
            [Tabby(), Ginger(kind="cat", coat="ginger"), Fish(kind="eel")],
        ),
        (
            Annotated[float, pydantic.Field(gt=0, le=1, json_schema_extra={"unit": "kg", "item": 3})],
            [0.9, 1e-7],
        ),
        (Annotated[int, pydantic.Field(json_schema_extra={"format": "int64"})], [-(2**63)]),
    ],
)
def test_pydantic_and_the_grammar_take_what_the_other_writes(byte_model, annotation, values):
    adapter = pydantic.TypeAdapter(annotation)
    grammar = byte_model.compile("json", json.dumps(adapter.json_schema()))
    texts = [adapter.dump_json(value, warnings=False).decode() for value in values]
    assert byte_model.accepted(grammar, texts) == texts
    for text in byte_model.texts(grammar, 8):
        adapter.validate_json(text)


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
        ({"type": "integer", "maximum": 2**63 - 1}, ["-5", str(2**63 - 1)], [str(2**63)]),
        ({"type": "string", "maxLength": 2**31}, ['"abc"'], ["1"]),
        ({"type": "array"}, ["[1, 2]", "[1,2]", '[{"a": 1}]'], ["[1,  2]", "[ 1]", " []", "[] ", "[\n]"]),
        ({"properties": {"a/b": {"const": 1}}}, ['{"a/b": 1}'], ['{"a\\/b": 2}', '{"\\u0061/b": 2}']),
        ({"pattern": '^[^"]*$'}, [r'"a\\b\n"'], [r'"She said \"yes\""']),
        ({"pattern": r"^\p{Cc}$"}, [r'"\t"'], [r'"\""', r'"\\"']),
        ({"format": "time"}, ['"10:00:00.123456Z"'], ['"10:00:00.' + "1" * 21 + 'Z"']),
        ({"enum": ["\x01", 2**60 + 1, 2.0]}, [r'"\u0001"', str(2**60 + 1), "2", "2.0"], [str(2**60)]),
        ({"enum": [1, False]}, ["1", "false"], ["true", "0"]),
        (
            {"patternProperties": {r"^\w$": {"const": 1}}, "additionalProperties": {"const": 2}},
            ['{"a": 1, "-": 2}'],
            ['{"a": 2}', '{"é": 1}', '{"é": 2}'],
        ),
        (
            {"type": "object", "oneOf": [{"properties": {"a": {"const": n}}} for n in (1, 2)]},
            ['{"a": 1}', '{"a": 2}'],
            ["{}"],
        ),
        (
            {"patternProperties": {f"^k{n}_": {"const": n} for n in range(14)}},
            ['{"k3_a": 3, "k13_": 13, "z": 0}'],
            ['{"k1_": 3}'],
        ),
        (dict.fromkeys(ANNOTATIONS.split(), "a") | {"type": "null"}, ["null"], ["1"]),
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
    with pytest.raises(RequestError, match=r"\$ref.*1,200"):
        model.compile("json", chain(990))


def test_json_object_is_any_object(model):
    grammar = model.compile("json_object", "")
    assert all(isinstance(json.loads(text), dict) for text in model.texts(grammar))
    assert model.accepts(grammar, '{"a": [1.5, {"b": null}]}')
