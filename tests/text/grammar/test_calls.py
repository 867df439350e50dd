"""Calls that a grammar keeps valid, grammars that wait for reasoning, and structural tags."""

import contextlib
import json
import random

import jsonschema
import numpy as np
import pytest

from tests.helpers import events, finals, run
from tests.text.chat.families import (
    ASK,
    FAMILIES,
    SELDOM,
    TOOLS,
    WITH_OWN_TESTS,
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
from tests.text.grammar.schemas import random_schema
from tests.text.grammar.walks import allowed
from tpullm import RequestError, SamplingParams, StructuredOutputsParams
from tpullm.outputs import Finish
from tpullm.testing import replay
from tpullm.text.grammar.json_grammar import schema_to_lark
from tpullm.text.grammar.string_formats import FORMATS

AWKWARD = tool(
    "set.all",
    ["a", "b", "c", "when"],
    a={"type": ["string", "integer", "null"], "minimum": 10, "maxLength": 2, "pattern": "^[0-9nul]*$"},
    b={"enum": ["1", 2, "true", None, "x y"]},
    c={
        "type": "array",
        "items": {"type": "object", "properties": {"k": {"type": "string"}}, "required": ["k"]},
        "maxItems": 1,
    },
    when={"type": "string", "format": "date"},
)
OPENINGS = {"hermes": "<tool_call>", "xml": "<tool_call>", "llama4": "[f(", "gemma": "<|tool_call>"}
OPENINGS |= {"glm45": "<tool_call>", "dsml-special": "<｜DSML｜function_calls>"}
NAMED = {"type": "function", "function": {"name": "get"}}
CLOSES = {
    b"<parameter=": "\n</parameter>\n",
    b"<parameter name": "</parameter>\n",
    b"<arg_key>": "</arg_value>",
    b' string="': "</｜DSML｜parameter>\n",
}
"""What ends an argument in tags, by what shows that a text has such tags."""


def walk(engine, prompt, rng, params=None, start=""):
    """The message of a random path through the masks, or None if it is long. It leans to what closes."""
    rules = engine.validator.spec(prompt, params).rules
    spellings = map(engine.tokenizer.token_bytes, range(engine.vocab_size))
    closers = (b'"', b"'", b"}", b"]", b")", b"\n", b"<", b"/", b",")
    weights = np.array([40.0 if data in closers or data[:1] in b"<[" else 1.0 for data in spellings])
    weights[list(rules.stop_tokens)] = 200
    matcher, ids, text = rules.grammar.start(), encode(engine.tokenizer, start), b""
    assert all(map(matcher.advance, ids))
    while len(ids) < 400:
        options = allowed(matcher)
        assert options, f"{text} {matcher.error()}"
        closing = encode(engine.tokenizer, next((end for tag, end in CLOSES.items() if tag in text), ""))
        can_close = closing and rng.random() < 0.3 and matcher.accepted_prefix(closing) == len(closing)
        for token_id in closing if can_close else rng.choices(options, weights[options].tolist()):
            assert matcher.advance(token_id)
            ids.append(token_id)
            text += engine.tokenizer.token_bytes(token_id)
        if ids[-1] in rules.stop_tokens:
            return rules.reply.message(ids, Finish("stop"))
    return None


def check_walks(engine, tools, rng, count):
    talk, schemas = (
        engine.conversation(ASK, tools, tool_choice="required"),
        {t["function"]["name"]: t["function"]["parameters"] for t in tools},
    )
    pending = engine.validator.spec(talk, None).rules.reply.pending_reasoning()
    start = pending.marks.close if pending and pending.has_begun else ""
    if pending and not pending.has_begun and pending.marks.close == "</think>":
        start = pending.marks.open + pending.marks.close
    messages = [message for _ in range(count) if (message := walk(engine, talk, rng, start=start))]
    for message in messages:
        assert calls_of(message) and message["content"] == "", f"{schemas} {message}"
        for name, arguments in calls_of(message):
            jsonschema.validate(
                arguments, schemas[name], format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
            )
    return len(messages)


def is_enforced(schema):
    with contextlib.suppress(RequestError):
        return bool(schema_to_lark(schema))
    return False


@counts(4, 100)
@families("hermes", "xml", "harmony")
def test_a_forced_call_parses_and_fits_its_schema(family, count):
    assert check_walks(speaker(family), [*TOOLS, AWKWARD], random.Random(1), count) >= count / 4


@pytest.mark.slow
@counts(10, 300)
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=SELDOM * (name in WITH_OWN_TESTS)) for name in OPENINGS]
)
def test_any_schema_is_enforced_or_refused_in_each_notation(family, count):
    """If a response format can enforce it, so can a forced call. Otherwise the masks have no dead end."""
    engine, rng, done = speaker(family), random.Random(2), 0
    for _ in range(count):
        schema = random_schema(rng)
        definitions = {key: schema.pop(key) for key in ["$defs"] if key in schema}
        given = tool("f", ["x"], x=schema)
        given["function"]["parameters"] |= definitions
        try:
            if is_enforced(given["function"]["parameters"]):
                done += bool(check_walks(engine, [given], rng, 2))
            walk(engine, engine.conversation(ASK, [given], tool_choice="required"), rng)
            walk(engine, engine.conversation(ASK, [given]), rng, start=OPENINGS[family])
        except RequestError as error:
            assert any(cause in str(error) for cause in ("unsatisfiable", "cannot spell", "invalid schema"))
    assert done >= count / 3


@families("hermes", "llama4")
def test_a_call_passes_over_formats_that_are_too_hard_to_combine(family):
    hard = {"type": "string", "maxLength": 20, "allOf": [{"format": "email"}, {"format": "hostname"}]}
    with pytest.raises(RequestError, match="too hard to check"):
        schema_to_lark(hard)
    engine = speaker(family)
    given = tool(
        "f", ["n"], n={"type": "integer"}, x={"type": "array", "items": hard}, y=hard | {"const": "a"}
    )
    for choice in ("auto", "required"):
        talk = engine.conversation(ASK, [given], tool_choice=choice)
        assert says(engine, talk, written(engine, calling(("f", {"n": 1}))))
        assert not says(engine, talk, written(engine, calling(("f", {"n": 1, "x": ["a" * 21]}))))


@pytest.mark.parametrize("family", ["hermes", "xml", "llama4"])
def test_too_many_patterns_on_one_string_are_refused(family):
    patterns = [{"pattern": f"a.{{{index}}}b{index}"} for index in range(13)]
    with pytest.raises(RequestError, match="13 patterns and formats, and the limit is 12"):
        speaker(family).chat(ASK, tools=[tool("f", x={"type": "string", "allOf": patterns})])


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_without_quotes_is_one_that_json_allows(name):
    engine, rng = speaker("gemma"), random.Random(0)
    schema = {"type": "string", "format": name}
    talk = engine.conversation(
        ASK, [tool("f", ["x"], x=schema)], tool_choice={"type": "function", "name": "f"}
    )
    texts = [calls_of(message)[0][1]["x"] for _ in range(4) if (message := walk(engine, talk, rng))]
    assert texts
    for text in texts:
        form = StructuredOutputsParams(json=schema)
        matcher, ids = (
            engine.validator.spec("a", SamplingParams(structured_outputs=form)).rules.grammar.start(),
            encode(engine.tokenizer, f'"{text}"'),
        )
        assert matcher.accepted_prefix(ids) == len(ids), text


def says(engine, prompt, text, **fields):
    """Whether the grammar allows this text, tokenized as usual."""
    return reply(engine, prompt, saying(engine, text, **fields)).finish_reason != "error"


@families("llama3")
def test_auto_is_free_until_a_call_opens(family):
    engine = speaker(family)
    talk, params = engine.conversation(ASK, TOOLS), SamplingParams(seed=0, max_tokens=30, top_k=200, n=2)
    free, bound = (engine.generate(each, params)[0].outputs for each in (talk.with_tool_choice("none"), talk))
    for one, other in zip(free, bound, strict=True):
        text = engine.tokenizer.decode(one.token_ids)
        assert one.token_ids == other.token_ids or any(
            mark in text for mark in ("tool_call>", "TOOL_CALLS", "python_tag")
        )
    good = written(engine, calling(("get", {"city": "Oslo", "days": 2})))
    assert says(engine, talk, good)
    for bad in (good.replace("2", "0"), good.replace("city", "town")):
        assert not says(engine, talk, bad) and says(engine, talk.with_tool_choice("none"), bad)
    assert not calls_of(reply(engine, talk.with_tool_choice("none"), saying(engine, good)).message)


def test_a_token_may_run_past_a_trigger_only_as_the_call_does():
    engine = speaker("spelt")
    matcher = engine.validator.spec(engine.conversation(ASK, TOOLS), None).rules.grammar.start()
    assert all(map(matcher.advance, encode(engine.tokenizer, "So <tool_call")))
    barred = set(range(engine.vocab_size)) - set(allowed(matcher))
    assert barred == set(encode(engine.tokenizer, ">x")) and not matcher.advance(barred.pop())


def test_a_named_tool_is_called_once():
    engine = speaker("hermes")
    talk, get = engine.conversation(ASK, TOOLS, tool_choice=NAMED), ("get", {"city": "a"})
    texts = [written(engine, calling(*calls)) for calls in ([get], [get, get], [("get_time", {})])]
    assert [says(engine, talk, text) for text in texts] == [True, False, False]
    assert all(says(engine, talk.with_tool_choice("required"), text) for text in texts)
    assert not says(engine, talk.with_tool_choice("required"), "Hello")


@pytest.mark.parametrize(
    ("family", "thought", "lead"),
    [
        ("hermes", "<think>\nmaybe <tool_call> <s></think>\n\n", ""),
        ("spelt", "<think>maybe</think>\n", ""),
        ("spelt", "<think>\nmaybe</think>\n", ""),
        ("thinking", "maybe\n</think>\n\n", None),
        ("gemma", "<|channel>thought\nmaybe<channel|>", ""),
        (
            "harmony",
            "<|channel|>analysis<|message|>maybe<|end|><|start|>assistant",
            "<|channel|>final<|message|>",
        ),
    ],
)
def test_a_grammar_waits_for_the_reasoning(family, thought, lead):
    engine, form = speaker(family), {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])}
    talk, eos = engine.conversation(ASK), FAMILIES[family].eos[0]
    message = reply(engine, talk, saying(engine, f"{thought}{lead or ''}yes{eos}", **form)).message
    assert message["content"] == "yes" and "maybe" in message["reasoning_content"]
    assert not says(engine, talk, f"{thought}{lead or ''}maybe", **form)
    assert not says(engine, talk, thought[: thought.index("be")] + eos, **form)
    assert says(engine, talk, f"{lead or ''}no{eos}", **form) == (lead is not None)
    assert not says(engine, "A plain prompt", thought, **form)


def test_calls_are_the_same_under_drafts_preemption_and_replay():
    small = [tool("f", ["a", "b"], a={"enum": ["left", "right"]}, b={"type": "boolean"})]
    params = SamplingParams(seed=3, n=2, max_tokens=150)

    def outputs(**options):
        engine = speaker("llama3", check_invariants=True, record=True, block_size=8, **options)
        for choice in ("required", "required", "auto"):
            engine.add_request(engine.conversation(ASK, small, tool_choice=choice), params)
        steps = run(engine)
        return engine, steps, [output.outputs for _, output in sorted(finals(steps).items())]

    _, _, solo = outputs()
    engine, steps, busy = outputs(num_blocks=24, speculative_config={"method": "ngram"})
    assert busy == solo and events(steps, "preempted") and engine.stats().draft_acceptance_rate > 0
    assert all(len(calls_of(sample.message)) == 1 for samples in busy[:2] for sample in samples)
    again = finals(run(replay(engine.trace, until=1)))
    for key, output in finals(steps[1:]).items():
        assert output == again[key]
        assert [sample.message for sample in output.outputs] == [s.message for s in again[key].outputs]
    talk, one = (
        engine.conversation(ASK, small, tool_choice="required"),
        SamplingParams(seed=3, max_tokens=150),
    )
    assert "".join(engine.stream(talk, one)) == solo[0][0].text


def test_what_cannot_be_forced_is_refused():
    engine, impossible = (
        speaker("hermes"),
        [tool("f", ["x"], x={"type": "integer", "minimum": 2, "maximum": 1})],
    )
    for options, message in (
        ({"tools": impossible, "tool_choice": "required"}, "The tool 'f'.*unsatisfiable"),
        ({"tools": impossible, "tool_choice": NAMED}, "names 'get'"),
        ({"tools": [tool("f", x={"const": "\ud800"})]}, "surrogate"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
    ):
        with pytest.raises(RequestError, match=message):
            engine.chat(ASK, **options)
    with pytest.raises(RequestError, match="structured_outputs"):
        engine.chat(
            ASK,
            SamplingParams(structured_outputs=StructuredOutputsParams(regex="a")),
            tools=TOOLS,
            tool_choice=NAMED,
        )


def accepted(form, texts):
    engine, form = speaker("hermes"), StructuredOutputsParams(**form)
    return [text for text in texts if says(engine, "a", text + "<|im_end|>", structured_outputs=form)]


NUMBER = {"type": "integer", "maximum": 5}
TAG = {"begin": "<n=a>", "content": {"type": "json_schema", "json_schema": NUMBER}, "end": "</n>"}
TEXTS = ["", "hi", "<n=a>1</n>", "hi <n=a>1</n> <s> <n=a>2</n>.", "<n=a>9</n>", "<n=b>", "<n=a>1"]


@pytest.mark.parametrize(
    ("tag", "count"),
    [
        (
            json.dumps(
                {
                    "type": "structural_tag",
                    "triggers": ["<n="],
                    "structures": [{"begin": "<n=a>", "schema": NUMBER, "end": "</n>"}],
                }
            ),
            slice(4),
        ),
        ({"format": {"type": "triggered_tags", "triggers": ["<n="], "tags": [TAG]}}, slice(4)),
        (
            {
                "format": {
                    "type": "triggered_tags",
                    "triggers": ["<n="],
                    "tags": [TAG],
                    "stop_after_first": True,
                }
            },
            slice(3),
        ),
        (
            {"format": {"type": "triggered_tags", "triggers": ["<n="], "tags": [TAG], "at_least_one": True}},
            slice(2, 3),
        ),
        ({"format": {"type": "or", "elements": [{"type": "regex", "pattern": "hi|x"}, TAG]}}, slice(1, 3)),
        ({"format": {"begin": "<n=a>", "content": {"type": "any_text"}, "end": "</n>"}}, slice(2, 5, 2)),
        (
            {
                "format": {
                    "type": "sequence",
                    "elements": [{"type": "grammar", "grammar": 'root ::= "h" [a-z]'}, {"type": "any_text"}],
                }
            },
            slice(1, 4, 2),
        ),
    ],
)
def test_structural_tags(tag, count):
    assert accepted({"structural_tag": tag}, TEXTS) == TEXTS[count]


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("{", "not valid JSON"),
        ({"triggers": []}, "format"),
        ({"format": {"type": "dispatch"}}, "one of"),
        ({"format": {"type": "any_text", "excludes": ["a"]}}, "excludes"),
        ({"format": {"type": "star", "content": {"type": "any_text"}}}, "only last"),
        ({"format": {"type": "const_string", "value": 1}}, "wrong type"),
        ({"format": {"type": "const_string", "value": "a</s>"}}, "EOS"),
        ({"format": {"type": "triggered_tags", "triggers": ["<x"], "tags": [TAG]}}, "begins none"),
        (
            {"format": {"type": "triggered_tags", "triggers": ["<n"], "tags": [TAG, TAG | {"begin": "x"}]}},
            "none of its triggers",
        ),
        ({"structures": [1], "triggers": ["a"]}, "element"),
    ],
)
def test_bad_structural_tags_are_refused(tag, message):
    with pytest.raises(RequestError, match=message):
        accepted({"structural_tag": tag}, [""])


@pytest.mark.slow
@counts(100, 3000)
def test_a_damaged_tag_or_tool_is_enforced_or_refused(count):
    engine, rng = speaker("xml"), random.Random(0)
    tags = {"type": "triggered_tags", "triggers": ["<n="], "tags": [TAG]}
    repeated = {"type": "tags_with_separator", "tags": [TAG], "separator": ","}
    whole = {"format": {"type": "sequence", "elements": [{"type": "plus", "content": repeated}, tags]}}

    def damaged(value):
        if rng.random() < 0.04:
            return rng.choice([None, "", "<s>", "a\0\n", 1, True, [], [""], {}, TAG, tags, {"$ref": "#"}])
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items() if rng.random() > 0.02}
        return list(map(damaged, value)) if isinstance(value, list) else value

    def tagged():
        form = StructuredOutputsParams(structural_tag=json.dumps(damaged(whole)))
        return engine.generate("a", SamplingParams(structured_outputs=form, max_tokens=2))

    def forced():
        return engine.chat(ASK, SamplingParams(max_tokens=2), tools=damaged(TOOLS), tool_choice="required")

    endings = []
    for run_one in rng.choices([tagged, forced], k=count):
        with contextlib.suppress(RequestError):
            endings.append(run_one()[0].outputs[0].finish_reason)
    assert count / 10 < len(endings) < count and set(endings) <= {"length", "stop"}


def test_special_tokens_and_schemas_in_lark():
    grammar = 'start: /[a-z <>]*/ </think> <|im_start|> %json {"enum": ["<s> %json", 1]} "!"\n%ignore "_"'
    texts = ["hm</think><|im_start|>1!", "</think><|im_start|>2!", "</think>1!", "a b</think>_<|im_start|>1!"]
    assert accepted({"grammar": grammar}, texts) == [texts[0], texts[3]]


def test_a_stop_string_ends_a_grammars_text():
    engine, form = speaker("hermes"), StructuredOutputsParams(regex=r"\w{1,5}@\w{1,5}\.com\n")
    sampled = reply(engine, "a", SamplingParams(structured_outputs=form, stop=["\n"], max_tokens=30))
    assert sampled.text.endswith(".com") and sampled.stop_reason == "\n"
