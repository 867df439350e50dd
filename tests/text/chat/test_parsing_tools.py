"""Tools come in several forms, and only a call that fits its tool's schema is one."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from tests.helpers import finals, run
from tests.text.chat.families import (
    ASK,
    FAMILIES,
    calling,
    calls_of,
    counts,
    encode,
    families,
    reply,
    saying,
    speaker,
    tool,
    written,
)
from tpullm import RequestError
from tpullm.outputs import Finish
from tpullm.testing import replay
from tpullm.text.chat import tool_schemas
from tpullm.text.replies import Reply

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PAY = tool("pay", ["amount"], amount=INTEGER)
TEXTS = ["90210", "true", "None", "[1, 2]", "(8, 6)", '{"a": 1}', " a \"b\" 'c' \\d é\n日 ", "\a\t", ""]
KEYS = ["repo", "path", "per_page", "Content-Type", "$top", "xml:lang", "a.b", "from"]
NAMES = ["get-time", "files/read", "github.issues:list", "@scope/get_2"]


def with_schema(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def read(schema, arguments, family="hermes"):
    """The arguments as they come back from the template's text for them, or None if they are no call."""
    engine, tools = speaker(family), [with_schema(schema)]
    calls = calls_of(engine.parse_message(written(engine, calling(("f", arguments)), tools=tools), tools))
    return calls[0][1] if calls else None


def exactly(value):
    """In Python, True == 1 == 1.0."""
    return json.dumps(value, sort_keys=True)


def random_argument(rng, depth=0):
    """A schema of a kind that MCP servers publish, a value that fits it, and one that does not."""
    if depth < 2 and rng.random() < 0.3:
        if rng.random() < 0.5:
            return random_object(rng, depth + 1)
        schema, good, bad = random_argument(rng, depth + 1)
        return {"type": "array", "items": schema}, [good] * rng.randint(0, 2), [good, bad]
    text = rng.choice(TEXTS)
    return rng.choice(
        [
            (STRING | {"maxLength": 30}, text, "x" * 31),
            ({"type": "string", "enum": ["open", text]}, text, "shut"),
            ({"type": "string", "pattern": "^(?!0)[0-9]+$"}, "90210", "01234"),
            (INTEGER, rng.randint(-9, 9), rng.choice(["lots", 1.5, None, [1]])),
            ({"type": "number", "minimum": 1, "maximum": 100}, rng.choice([1, 2.5, 1e2]), 0.5),
            ({"type": "boolean"}, rng.random() < 0.5, "yes"),
            ({"anyOf": [STRING | {"minLength": 5}, {"type": "null"}]}, rng.choice([None, "90210"]), "abc"),
            ({"oneOf": [INTEGER | {"maximum": 9}, {"const": "12"}]}, rng.choice([7, "12"]), 13),
            ({"type": "array", "uniqueItems": True}, [1, True, {"a": 1}], [{"a": 1}, {"a": 1.0}]),
        ]
    )


def random_object(rng, depth=0):
    drawn = {key: random_argument(rng, depth) for key in rng.sample(KEYS, rng.randint(1, 4))}
    required, *optional = rng.sample(list(drawn), len(drawn))
    schema = {"type": "object", "properties": {key: drawn[key][0] for key in drawn}, "required": [required]}
    good = {key: drawn[key][1] for key in [*optional[rng.randint(0, 1) :], required]}
    wrong = rng.choice(list(drawn))
    lacking = {key: value for key, value in good.items() if key != required}
    return schema, good, rng.choice([lacking, good | {wrong: drawn[wrong][2]}])


def wrapped(rng, schema):
    other = {"type": "object", "properties": {"other": INTEGER}, "required": ["other"]}
    return rng.choice(
        [
            schema,
            {"oneOf": [other, schema]},
            {"anyOf": [other, {"allOf": [{"type": "object"}, schema]}]},
            {"$ref": "#/$defs/a~1b", "$defs": {"a/b": schema}},
        ]
    )


@counts(12, 300)
@families("hermes", "xml", "llama4", "gemma")
def test_a_valid_call_is_read_unchanged_and_an_invalid_one_stays_in_the_content(family, count):
    engine, rng = speaker(family), random.Random(0)
    for _ in range(count):
        schema, good, bad = random_object(rng)
        name, schema = rng.choice(NAMES), wrapped(rng, schema)
        judge, tools = jsonschema.Draft202012Validator(schema), [with_schema(schema, name)]
        assert judge.is_valid(good) and not judge.is_valid(bad)
        prompt = engine.conversation(ASK, tools).as_prompt()
        for called, arguments in ((name, good), (name, bad), ("unknown", good)):
            text = written(engine, calling((called, arguments)), tools=tools)
            if family == "llama4" and ("None" in text or "True" in text):  # Its template replaces words.
                text = (
                    f"[{called}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})]<|eot|>"
                )
            closing = "</think>" * (family in ("thinking", "glm47", "minimax"))
            ids = encode(engine.tokenizer, closing + text.split("</think>")[-1])
            sampled = Reply(prompt.turn, prompt.layout.token_ids).message(ids, Finish("stop"))
            for message in (sampled, engine.parse_message(text, tools)):
                if (called, arguments) == (name, good):
                    assert exactly(calls_of(message)) == exactly([(name, good)]) and not message["content"]
                else:
                    assert "tool_calls" not in message and called in message["content"], text


def test_a_call_that_no_grammar_held_is_checked():
    engine = speaker("hermes")
    tools = [tool("tag", tags={"type": "array", "uniqueItems": True}), PAY]
    text = written(engine, calling(("tag", {"tags": [1, 1]}), ("pay", {"amount": 3})), tools=tools)
    message = reply(engine, engine.conversation(ASK, tools), saying(engine, text)).message
    assert calls_of(message) == [("pay", {"amount": 3})] and '"tags": [1, 1]' in message["content"]


def test_a_tag_takes_its_type_from_the_branch_that_the_other_arguments_choose():
    branches = [
        {"properties": {"by": {"const": kind}, "value": value}, "required": ["by", "value"]}
        for kind, value in (("id", INTEGER), ("zip", STRING))
    ]
    for arguments in ({"value": "90210", "by": "zip"}, {"value": 90210, "by": "id"}):
        assert exactly(read({"oneOf": branches}, arguments, "xml")) == exactly(arguments)
    many = {f"key{index}": str(index) for index in range(300)}
    assert read({"additionalProperties": STRING}, many, "xml") == many


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"enum": ["a"], "nullable": True}, None, 1),
        (
            {"items": [STRING, {"$ref": "#/properties/x/items/0"}], "additionalItems": False},
            ["a", "b"],
            ["a", 1],
        ),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"dependencies": {"a": ["b"]}, "description": None}, {"a": 1, "b": 1}, {"a": 1}),
        ({"$ref": "#/components/Size"}, None, 2.5),
        ({"$ref": "#size", "$defs": {"a": INTEGER | {"$anchor": "size"}}}, 1, 2.5),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, "2024-02-29T12:00:00Z", "tomorrow"),
        ({"format": "time"}, "12:00:00+01:00", "noon"),
        ({"pattern": r"^(?<word>\p{L}+)$"}, "é日", "a1"),
        ({"pattern": "(?x) ^ a+  # (\n $"}, "aa", "a a"),
        ({"patternProperties": {"^a": INTEGER}, "additionalProperties": STRING}, {"a": 1, "b": ""}, {"b": 1}),
    ],
)
def test_the_keywords_of_each_dialect(schema, good, bad):
    parameters = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"x": schema},
        "components": {"Size": INTEGER | {"nullable": True}},
    }
    assert read(parameters, {"x": good}) == {"x": good} and read(parameters, {"x": bad}) is None


def test_a_tool_takes_only_the_arguments_that_it_lists_unless_it_says_more():
    listed, given = {"properties": {"a": INTEGER}}, {"a": 1, "b": 2}
    assert [read(schema, given) for schema in (None, {}, listed)] == [None] * 3
    for schema in ({"type": "object"}, listed | {"additionalProperties": True}, listed | {"required": ["b"]}):
        assert read(schema, given) == given


def test_an_integer_is_handed_on_as_one():
    schema = {"properties": {"a": INTEGER, "b": {"items": INTEGER}, "c": {"type": "number"}}}
    assert exactly(read(schema, {"a": "3", "b": [5.0], "c": 5.0})) == exactly({"a": 3, "b": [5], "c": 5.0})


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(50)} | {"d50": {}}


@pytest.mark.parametrize(
    "schema",
    [
        {
            "additionalProperties": {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "pattern": "^(a|a)*$",
            }
        },
        {"additionalProperties": True, "patternProperties": {"^(a|a)*$": {}}},
        {"$ref": "#/$defs/d0", "$defs": DOUBLING},
        {"not": {"$ref": "#"}},
    ],
)
def test_a_schema_that_would_take_for_ever_to_check_does_not(schema, monkeypatch):
    monkeypatch.setattr(tool_schemas, "MAX_SECONDS", 0.05)
    with pytest.warns(UserWarning, match="stays in the content"):
        assert read(schema, {"a" * 60 + "!": "a" * 60 + "!"}) is None


SCHEMA = PAY["function"]["parameters"]
ABOUT = {"name": "pay", "description": "A tool."}


@pytest.mark.parametrize(
    "given",
    [
        ABOUT | {"inputSchema": SCHEMA, "outputSchema": SCHEMA, "annotations": {"title": "Pay"}},
        ABOUT | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
        ABOUT | {"type": "function", "parameters": SCHEMA, "strict": True},
        ABOUT | {"parametersJsonSchema": SCHEMA},
        {"type": "function", "function": ABOUT | {"inputSchema": SCHEMA}},
    ],
)
def test_each_form_of_a_tool_is_the_same_tool(given):
    engine, template = speaker("hermes"), "<tool_call>{{ tools | tojson }}{{ messages[0].content }}"
    talk, usual = (
        engine.conversation(ASK, [each], tool_choice=each, chat_template=template) for each in (given, PAY)
    )
    assert talk.token_ids == usual.token_ids
    text = '<tool_call>{"name": "pay", "arguments": {"amount": 3}}</tool_call>'
    assert calls_of(reply(engine, talk, saying(engine, text)).message) == [("pay", {"amount": 3})]
    assert not calls_of(engine.parse_message(text.replace("3", '"lots"'), [given]))


def nested(depth):
    return {"properties": {"a": nested(depth - 1)}} if depth else {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (ABOUT | {"args_schema": SCHEMA}, "'args_schema', which would be ignored"),
        (ABOUT | {"parameter_definitions": {"amount": {"type": "int"}}}, "'parameter_definitions'"),
        ({"type": "function", "function": ABOUT, "parameters": SCHEMA}, "'parameters', which"),
        (ABOUT | {"parameters": SCHEMA, "required": ["amount"]}, "'required', which"),
        (ABOUT | {"parameters": SCHEMA, "inputSchema": {"type": "object"}}, "different schemas"),
        ({"type": "bash_20250124", "name": "bash"}, "only its provider knows"),
        ({"toolSpec": ABOUT}, "has no name"),
        (with_schema({}, "pay"), "Two different tools are named 'pay'"),
        (with_schema({"amount": INTEGER}), 'under "properties"'),
        (with_schema(STRING), 'arguments are an "object"'),
        (with_schema(json.dumps(SCHEMA)), "not a dict"),
        (tool("f", x={"type": "int"}), r"'f' has an invalid schema: at \$.properties.x.type"),
        (tool("f", x={"$ref": "#/$defs/Missing"}), "leads to nothing"),
        (tool("f", x={"$ref": "other.json#/Size"}), "none is fetched"),
        (tool("f", x={"$ref": "#/required"}), "invalid schema"),
        (tool("f", x={"pattern": "("}), "not a regular expression"),
        (tool("f", x={"pattern": "((a{1000}){1000}){1000}"}), "repeats more than"),
        (tool("f", x={"pattern": "(" * 40 + "a" + ")+" * 40}), "repeats more than"),
        (tool("f", x={"pattern": "(?i)(?x)(a{1000}) {1000}"}), "a flag"),
        (tool("f", x={"patternProperties": {"a": {}}, "unevaluatedProperties": False}), "beside"),
        (with_schema(nested(40)), "32 deep"),
    ],
)
def test_a_tool_that_would_be_misread_is_refused(given, message):
    engine = speaker("hermes")
    with pytest.raises(RequestError, match=message):
        engine.chat(ASK, tools=[PAY, given])
    with pytest.raises(RequestError, match=message):
        engine.parse_message("", [PAY, given])


def test_a_checkpoints_pattern_for_a_name_takes_more_than_a_word():
    call = {
        **{"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>", "content": "json"},
        "content_args": {"unquoted_keys": True},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    given = json.dumps({"fields": {"tool_calls": call, "content": {}}})
    engine = speaker(replace(FAMILIES["gemma"], response_template=given))
    message = engine.parse_message("<|tool_call>call:get-time{a b:1,12:30:2}<tool_call|>")
    assert calls_of(message) == [("get-time", {"a b": 1, "12:30": 2})]


def test_a_trace_whose_tools_would_be_refused_still_replays():
    engine, text = (
        speaker("hermes", record=True),
        '<tool_call>{"name": "pay", "arguments": {"amount": 3}}</tool_call>',
    )
    engine.chat(ASK, saying(engine, text), tools=[PAY])
    (added,) = (record for record in engine.trace.records if record["op"] == "add")
    added["reply"]["tools"] = [tool("pay", amount={"type": "int"})]
    (output,) = finals(run(replay(engine.trace, until=1))).values()
    assert calls_of(output.outputs[0].message) == [("pay", {"amount": 3})]
