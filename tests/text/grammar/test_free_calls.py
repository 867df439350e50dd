"""Under "auto", a valid call is never changed, and an invalid one is steered."""

import json
import random

import jsonschema
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.text.chat.families import (
    ASK,
    FAMILIES,
    SELDOM,
    WITH_OWN_TESTS,
    calls_of,
    counts,
    encode,
    reply,
    saying,
    speaker,
    tool,
)
from tests.text.grammar.schemas import FORMATS, random_schema, random_value
from tests.text.grammar.valid_calls import NAMES, Hand, objects
from tpullm import RequestError
from tpullm.text.grammar import lark

DEFAULT_LORA_GROUPS = ["hermes", "xml", "llama4", "gemma"]
OTHERS = [
    "spelt",
    "llama3",
    "llama4-json",
    "mistral-list",
    "mistral-args",
    "harmony",
    "deepseek3",
    "deepseek31",
    "kimi",
]
notations = pytest.mark.parametrize("family", DEFAULT_LORA_GROUPS)


def matcher_for(engine, tools, choice="auto"):
    return engine.validator.spec(
        engine.conversation(ASK, tools, tool_choice=choice), None
    ).rules.grammar.start()


def masked_at(engine, matcher, ids):
    """The text up to the first of these tokens that a mask denies, or None. The matcher is left as it was."""
    for count, token_id in enumerate(ids):
        if not int(matcher.mask()[token_id // 32]) >> token_id % 32 & 1:
            matcher.rollback(count)
            return b"".join(map(engine.tokenizer.token_bytes, ids[: count + 1])).decode(errors="replace")
        assert matcher.advance(token_id)
    matcher.rollback(len(ids))
    return None


def turn_ids(engine, family, text):
    return encode(engine.tokenizer, text + FAMILIES[family].eos[-1 if family == "harmony" else 0])


def allows(family, tools, *calls, choice="auto"):
    """For each call, whether the masks let the model write it."""
    engine = speaker(family)
    matcher, hand = matcher_for(engine, tools, choice), Hand(random.Random(0))
    hand.indent, hand.comma, hand.colon = None, ",", ":"
    texts = [call if isinstance(call, str) else hand.call(family, *call) for call in calls]
    return [masked_at(engine, matcher, turn_ids(engine, family, text)) is None for text in texts]


@counts(12, 400)
@pytest.mark.parametrize(
    "family",
    [
        *DEFAULT_LORA_GROUPS,
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS),
        *(pytest.param(name, marks=SELDOM) for name in WITH_OWN_TESTS),
    ],
)
def test_a_valid_call_is_never_changed(family, count):
    engine = speaker(family)

    @settings(max_examples=count, phases=[Phase.generate])
    @given(objects(), st.sampled_from(NAMES), st.integers(0, 2**32))
    def check(drawn, name, seed):
        schema, arguments = drawn
        jsonschema.validate(arguments, schema)
        tools = [
            tool("get_more", x={"type": "integer"}),
            {"type": "function", "function": {"name": name, "parameters": schema}},
        ]
        text = Hand(random.Random(seed)).call(family, name, arguments)
        ids = turn_ids(engine, family, "</think>" * (family in ("glm47", "minimax")) + text)
        assert masked_at(engine, matcher_for(engine, tools), ids) is None, text
        ((called, read),) = calls_of(engine.parse_message(text + engine.tokenizer.decode(ids[-1:]), tools))
        # XML has no quotes, so where a schema allows both, 90210 may be read as a number.
        assert called == name and (read == arguments or family in ("xml", "glm45", "glm47", "minimax")), text

    check()


@pytest.mark.slow
@counts(15, 500)
@pytest.mark.parametrize("family", DEFAULT_LORA_GROUPS)
def test_no_keyword_masks_a_value_that_a_validator_accepts(family, count):
    engine, rng, num_valid = speaker(family), random.Random(0), 0
    checker = jsonschema.FormatChecker(())
    for name, example in FORMATS.items():
        checker.checks(name)(lambda value, example=example: value == example)
    for _ in range(count):
        schema = random_schema(rng)
        tools = [tool("f", x=schema)]
        parameters = tools[0]["function"]["parameters"]
        parameters["$defs"] = schema.pop("$defs")
        validator = jsonschema.Draft202012Validator(parameters, format_checker=checker)
        candidates = [{"x": random_value(rng, schema, parameters)} for _ in range(10)]
        try:
            matcher = matcher_for(engine, tools)
        except RequestError as error:
            assert "invalid schema" in str(error)
            continue
        for arguments in filter(validator.is_valid, candidates):
            text = Hand(rng).call(family, "f", arguments)
            ids = turn_ids(engine, family, text)
            # A format does not read every value back, and a bare string cannot hold a special token.
            if "</s>" not in text and calls_of(engine.parse_message(text, tools)) == [("f", arguments)]:
                assert matcher.accepted_prefix(ids) == len(ids), f"{schema} {text}"
                num_valid += 1
    assert num_valid > count


FILES = [tool("read", ["repo"], path={"type": "string"}, repo={"type": "string"})]


@pytest.mark.parametrize("choice", ["auto", "required", FILES[0]])
def test_an_optional_property_may_follow_a_required_one(choice):
    engine, text = speaker("hermes"), '{"name": "read", "arguments": {"repo": "kelp", "path": "c.txt"}}'
    talk = engine.conversation(ASK, FILES, tool_choice=choice)
    sampled = reply(engine, talk, saying(engine, f"<tool_call>\n{text}\n</tool_call><|im_end|>"))
    assert calls_of(sampled.message) == [("read", {"repo": "kelp", "path": "c.txt"})]


@notations
def test_an_invalid_call_is_steered_beside_what_cannot_be_enforced(family):
    pay = tool(
        "pay",
        ["amount"],
        amount={"type": "integer", "minimum": 1, "maximum": 100},
        tags={"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
        code={"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3},
        to={"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]},
    )
    tools, valid = (
        [tool("files/read"), pay],
        {"tags": ["b"], "to": {"x": 1, "id": 2}, "code": "AB", "amount": 7},
    )
    changes = [{"amount": "lots"}, {"amount": None}, {"tags": ["c"]}, {"code": "ab"}, {"code": "ABCD"}]
    invalid = [valid | change for change in [*changes, {"to": {"x": 1}}, {"other": 1}]] + [{"code": "A"}]
    calls = [("pay", arguments) for arguments in (valid, *invalid)]
    assert allows(family, tools, *calls) == [True] + [False] * len(invalid)


def hermes(arguments, name="f"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "minimum": 1, "maximum": 100}, "1 100.00 1e2 2.5E+1", "0 101 500 25.5 1e+ -1"),
        (
            {"type": "number", "minimum": 0, "maximum": 1},
            "0 -0.0 2.5e-05 0." + "3" * 30,
            "20 15.5 9.5e0 -0.5",
        ),
        ({"type": "object", "propertyNames": {"type": "integer"}}, "{}", '{"1":2}'),
        ({"type": "string", "pattern": "(?i)(^ab$)|(^c)"}, '"Ab" "cx"', '"abx" "xc"'),
        ({"const": "a/é"}, r'"a/é" "\u0061\/\u00E9"', r'"a/e" "a\u002fe"'),
        ({"type": "string", "maxLength": 1}, r'"\ud83d\ude00" "\u0000"', r'"\ud83d" "\u0061b" "\x"'),
        (
            {"type": "object", "properties": {"a": {}, "b": False}},
            '{"c":1,"a":2}',
            r'{"a":1,"\u0061":2} {"b":1}',
        ),
        (
            {"properties": {"a": {}, "b": {}}, "minProperties": 2, "maxProperties": 2},
            '{"c":1,"b":1}',
            '{"a":1} {"a":1,"b":1,"c":1}',
        ),
    ],
)
def test_spellings(schema, valid, invalid):
    texts = [hermes(f'{{"x": {text}}}') for text in (*valid.split(), *invalid.split())]
    assert allows("hermes", [tool("f", x=schema)], *texts) == [True] * len(valid.split()) + [False] * len(
        invalid.split()
    )


@pytest.mark.parametrize(
    ("schema", "wrong"),
    [({"type": "integer"}, "2.5"), ({"type": "number", "minimum": 0, "maximum": 1}, "9.5")],
)
def test_a_wrong_number_is_not_forced_into_an_exponent_that_would_make_it_valid(schema, wrong):
    assert allows("hermes", [tool("f", x=schema)], hermes(f'{{"x": {wrong}}}')) == [True]


def test_a_call_may_have_any_of_the_shapes_that_are_read():
    tools, inside = (
        [tool("f"), tool("g", ["x"], x={})],
        ['{"name": "f"}', '{"id": "a", "parameters": {}, "name": "f"}'],
    )
    inside += [
        r'{"name": "g", "arguments": "{\"x\": 1}"}',
        '{"name": "g"}',
        '{"arguments": {"x": 1}, "name": "f"}',
    ]
    assert (
        allows("hermes", tools, *(f"<tool_call>{text}</tool_call>" for text in inside))
        == [True] * 3 + [False] * 2
    )


def test_any_tokens_may_spell_a_call_and_run_past_its_end():
    engine = speaker("spelt")
    matcher, text = matcher_for(engine, FILES), hermes('{"repo": "a"}', "read")
    by_letter = [id_ for letter in text for id_ in encode(engine.tokenizer, letter)]
    assert masked_at(engine, matcher, by_letter) is None
    assert masked_at(engine, matcher, turn_ids(engine, "spelt", f"{text}x and {text}\n{text}")) is None
    assert masked_at(engine, matcher, turn_ids(engine, "spelt", text + hermes("{}", "read")))
    call = '{"name": "read", "parameters": {"repo": "a"}}'
    assert allows("llama3", FILES, f"{call}; {call}") == [True]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_many_tools_and_many_properties_are_constrained(choice):
    number = {"type": "integer", "description": "A number. " * 200}
    tools = [tool(f"t{index}", ["amount"], amount=number) for index in range(128)]
    tools.append(tool("wide", ["p0"], **{f"p{index}": {"type": "integer"} for index in range(40)}))
    backwards = json.dumps({f"p{index}": index for index in reversed(range(40))})
    texts = [hermes('{"amount": 1}', "t127"), hermes(backwards, "wide"), hermes('{"amount": "lots"}', "t127")]
    assert allows("hermes", tools, *texts, choice=choice) == [True, True, False]


def test_more_tools_than_a_grammar_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(lark, "MAX_RULES", 100)
    with pytest.raises(RequestError, match="more than 100 rules.*fewer tools"):
        speaker("hermes").chat(ASK, tools=[tool(f"over{index}", x={}) for index in range(10)])


def test_what_a_format_cannot_spell_is_refused_only_if_a_call_needs_it():
    assert allows("llama4", [tool("f", **{"a b": {}})], "[f()]") == [True]
    assert allows("hermes", [tool("a b")], hermes("{}", "a b"), choice="required") == [True]
    for tools, message in (
        ([tool("f", ["a b"], **{"a b": {}})], "argument is named"),
        ([tool("a b")], "tool is named"),
    ):
        with pytest.raises(RequestError, match=f"{message} 'a b'"):
            speaker("llama4").chat(ASK, tools=tools)
