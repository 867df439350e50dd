"""Replies become messages."""

import ast
import copy
import dataclasses
import json
import pickle
import random
import re

import pytest

from tests.helpers import greedy, run
from tests.text.chat.families import (
    ASK,
    FAMILIES,
    TOOLS,
    calling,
    calls_of,
    counts,
    encode,
    families,
    reply,
    saying,
    speaker,
    written,
)
from tpullm import ConfigError, RequestError
from tpullm.outputs import Finish
from tpullm.testing import toy_engine
from tpullm.text.replies import Reply

TRICKY = {
    "city": ' a } ] ) " \' \\ </tool_call> </do> {"name": "get_time", "parameters": {}} é\n日 ',
    "days": 3,
    "exact": True,
    "more": {"a": [1.5, None, {"b": "}"}]},
    "zip": "01234",
}
GET, TIME = ("get", TRICKY), ("get_time", {})
CALL = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'
every_family = pytest.mark.parametrize("family", FAMILIES)


@families("hermes", "xml", "llama4", "mistral-ids", "harmony", "gemma")
def test_what_the_template_writes_is_read_back_and_goes_back_into_chat(family):
    engine, calls = speaker(family), [GET, TIME] if FAMILIES[family].several else [GET]
    text = written(engine, calling(*calls, reasoning_content="Hm."))
    sampled = engine.chat(ASK, saying(engine, text), tools=TOOLS)[0].outputs[0]
    for message in (sampled.message, engine.parse_message(text, TOOLS)):
        assert calls_of(message) == calls and message["content"] == ""
        assert message.get("reasoning_content") == ("Hm." if "Hm." in text else None)
        ids = [call["id"] for call in message["tool_calls"]]
        form = r"functions\.\w+:\d" if family == "kimi" else "[a-z0-9]{9}"
        assert len(set(ids)) == len(ids) and all(re.fullmatch(form, id_) for id_ in ids)
        assert written(engine, message) == text


@every_family
def test_a_call_that_is_cut_off_stays_in_the_content(family):
    engine = speaker(family)
    text = written(engine, calling(("get", {"city": "Oslo", "more": {"name": "get_time", "parameters": {}}})))
    for end in range(text.index("Oslo") + 4, text.rindex("}")):
        message = engine.parse_message(text[:end], TOOLS)
        assert "Oslo" in message["content"] and "tool_calls" not in message, text[:end]


@pytest.mark.parametrize(
    ("family", "text", "content", "count"),
    [
        ("hermes", f"Before\n{CALL}\nbetween {CALL} after<|im_end|>", "Before\nbetween\nafter", 2),
        ("hermes", f"<tool_call>{{oops}}</tool_call>{CALL}", "<tool_call>{oops}</tool_call>", 1),
        (
            "hermes",
            '<tool_call>[{"name": "get_time"}, {"name": "get_time", "arguments": "{}"}]</tool_call>',
            "",
            2,
        ),
        ("hermes", CALL.removesuffix("</tool_call>") + "<|im_end|>", "", 1),
        ("hermes", "<|im_start|>assistant\nYes <|im_end|>\n</s></s>\n", "Yes ", 0),
        ("hermes", f"<think>{CALL}</think>No.", "No.", 0),
        ("hermes", "  indented, and <think> is a word\n", None, 0),
        ("hermes", CALL.replace("{}", "[1]"), None, 0),
        ("hermes", CALL.replace('"arguments": {}', '"args": {"a": 1}'), None, 0),
        ("llama4-json", '[{"name": "get_time", "parameters": {}}, {"name": "get_time"}]<|eot|>', "", 2),
        ("hermes", CALL.replace("{}", '{"a": NaN}'), None, 0),
        ("hermes", CALL.replace("{}", '{"a": 1e999}'), None, 0),
        ("hermes", CALL.replace("{}", r'{"a": "\ud800"}'), None, 0),
        ("xml", "<tool_call>\n<function=get>\n<parameter=city>\nOslo\n</function>\n</tool_call>", None, 0),
        (
            "llama3",
            '<|python_tag|>{"name": "get_time", "parameters": {}}; {"name": "get_time"}<|eom_id|>',
            "",
            2,
        ),
        ("llama3", '{"name": "Bob", "age": 3}', None, 0),
        ("llama3", '{"name": "other", "parameters": {}}', None, 0),
        (
            "llama4",
            "Well: <|python_start|>[get(city='it\\'s', more={'a': None},), get_time()]<|python_end|>",
            "Well:",
            2,
        ),
        ("llama4", '[get(city=__import__("os").getcwd())] or [get(x) for x in y]', None, 0),
        (
            "mistral-list",
            'Yes.[TOOL_CALLS]get{"city": "a"}[TOOL_CALLS] [{"name": "get_time", "arguments": {}}]',
            "Yes.",
            2,
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.get_time <|constrain|>json<|message|>{}<|call|>",
            "One moment.",
            1,
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
            "4",
            0,
        ),
        ("own", '<do>{"name": 1}</do>', None, 0),
    ],
)
def test_text_around_calls_and_what_only_looks_like_one(family, text, content, count):
    message = speaker(family).parse_message(text, TOOLS)
    assert (message["content"], len(calls_of(message))) == (text if content is None else content, count)


def test_reasoning_that_the_prompt_opened():
    engine = speaker("thinking")
    whole = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    assert engine.chat(ASK, saying(engine, "Hm.\n</think>\n\nYes.<|im_end|>"))[0].outputs[0].message == whole
    assert engine.parse_message("Hm.\n</think>\n\nYes.") == whole
    assert reply(engine, "Bare <think>\n", saying(engine, "Hm.")).message == whole | {"content": ""}


def test_a_continued_message_is_whole():
    engine, begun = speaker("hermes"), {"role": "assistant", "content": CALL[:20]}
    options = {"tools": TOOLS, "continue_final_message": True, "add_generation_prompt": False}
    assert calls_of(
        engine.chat([*ASK, begun], saying(engine, CALL[20:]), **options)[0].outputs[0].message
    ) == [TIME]


def test_ordinary_tokens_that_spell_a_mark_are_text():
    engine, text = speaker("mistral-args"), "[TOOL_CALLS]get_time[ARGS]{}"
    letters = [id_ for letter in text for id_ in encode(engine.tokenizer, letter)]
    assert reply(engine, "a", saying(engine, letters)).message == {"role": "assistant", "content": text}
    assert calls_of(reply(engine, "a", saying(engine, text)).message) == [TIME]


def test_a_stop_may_close_a_call_and_is_never_content():
    engine = speaker("hermes")
    for stop in ({"stop": "</tool_call>"}, {"stop_token_ids": encode(engine.tokenizer, "</tool_call>")}):
        sampled = engine.chat(ASK, saying(engine, CALL + "more", **stop), tools=TOOLS)[0].outputs[0]
        assert (calls_of(sampled.message), sampled.message["content"]) == ([TIME], "")
    assert reply(engine, "a", saying(engine, "one, two", stop=", ")).message["content"] == "one"
    assert reply(engine, "a", saying(engine, "one\n\ntwo", stop="\n")).message["content"] == "one"


def test_each_step_has_a_message_and_a_call_keeps_its_id():
    engine = speaker("hermes")
    engine.add_request(engine.conversation(ASK, TOOLS), saying(engine, f"日{CALL} and so on"))
    messages = [output.outputs[0].message for step in run(engine) for output in step]
    assert len({call["id"] for message in messages for call in message.get("tool_calls", ())}) == 1
    assert not any("\ufffd" in message["content"] for message in messages)


def test_an_output_can_be_copied_and_pickled_with_its_message():
    engine = speaker("hermes")
    (output,) = engine.chat(ASK, saying(engine, CALL), tools=TOOLS)
    assert dataclasses.asdict(output)["finished"]
    for copied in (pickle.loads(pickle.dumps(output)), copy.deepcopy(output)):
        assert copied == output and calls_of(copied.outputs[0].message) == [TIME]


def test_calls_go_back_as_content_where_the_template_shows_nothing_else():
    engine, template = (
        speaker("hermes"),
        "Use <tool_call>.{% for m in messages %}|{{ m.content }}{% endfor %}",
    )
    (output,) = engine.chat([*ASK, calling(TIME, content="So")], greedy(), chat_template=template)
    assert output.prompt.endswith('|So\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>')


def test_a_checkpoints_pattern_sees_special_tokens_that_it_does_not_spell():
    fields = {"thinking": {"open_pattern": r"<(image|video)>", "close": "."}, "content": {}}
    engine = speaker(dataclasses.replace(FAMILIES["own"], response_template=json.dumps({"fields": fields})))
    message = reply(engine, "a", saying(engine, "<image>Hm. Yes")).message
    assert (message["reasoning_content"], message["content"]) == ("Hm", "Yes")


def test_the_choice_of_a_parser():
    unknown = "{{ tools }}{{ messages[0].content }}"
    engine = speaker("hermes")
    with pytest.warns(UserWarning, match="tool_call_parser"):
        assert (
            engine.chat(ASK, saying(engine, CALL), tools=TOOLS, chat_template=unknown)[0]
            .outputs[0]
            .message["content"]
            == CALL
        )
    with pytest.raises(RequestError, match="tool_call_parser"):
        engine.chat(ASK, tools=TOOLS, tool_choice="required", chat_template=unknown)
    assert calls_of(speaker("own", tool_call_parser="hermes").parse_message(CALL)) == [TIME]
    assert not calls_of(speaker("own").parse_message(CALL))
    with pytest.raises(ConfigError, match="llama3_json"):
        speaker("hermes", tool_call_parser="llama")
    with pytest.raises(RequestError, match="tokenizer"):
        toy_engine().generate([1], greedy())[0].outputs[0].message  # noqa: B018


@pytest.mark.parametrize(
    "broken", [[], {"version": 2}, {"fields": {"a": {"open_pattern": "("}}}, {"fields": {"a": 1}}]
)
def test_a_response_template_that_cannot_be_obeyed_is_reported(broken):
    engine = speaker(dataclasses.replace(FAMILIES["hermes"], response_template=json.dumps(broken)))
    with pytest.warns(UserWarning, match="response_template"):
        assert calls_of(engine.parse_message(CALL)) == [TIME]


@counts(60, 3000)
@families("hermes", "xml", "llama4", "gemma")
def test_nothing_raises_and_every_message_can_go_back(family, count):
    engine, rng = speaker(family), random.Random(0)
    text = written(engine, calling(GET, reasoning_content="Hm."))
    pieces = [*re.findall(r"<[^<>]*>|\[\w+\]|\w+|.", text, re.DOTALL), "[" * 200, "9" * 5000, "\\ud800", "\0"]
    for _ in range(count):
        changed = pieces[:-4]
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(changed) + 1)
            changed[at : at + rng.randint(0, 3)] = rng.choices(pieces, k=rng.randint(0, 2))
        message = engine.parse_message("".join(changed), rng.choice([TOOLS, None]))
        assert json.loads(json.dumps(message, allow_nan=False, ensure_ascii=False).encode()) == message
        assert isinstance(message["content"], str) and all(
            type(given) is dict for _, given in calls_of(message)
        )


@pytest.mark.slow
@pytest.mark.thorough
@every_family
def test_hostile_text_is_read_in_one_pass(family):
    """In quadratic time, each of these would take minutes."""
    engine = speaker(family)
    text = written(engine, calling(("get", {"city": "a", "more": {"b": [1]}})))
    starts = {text[start:end] for start in (0, text.index("get") - 12) for end in range(1, len(text), 5)}
    for piece in {
        *starts,
        " ",
        "\n",
        "[",
        "{",
        '"',
        "<",
        "a",
        "[a(",
        "<think>",
        " to=a",
        "(",
        "a:",
        "'''",
    } - {""}:
        for hostile in (piece * (100_000 // len(piece)), piece + " " * 100_000 + "x"):
            assert engine.parse_message(f"<think>{hostile}", TOOLS)["role"] == "assistant"
            assert engine.parse_message(hostile, TOOLS)["role"] == "assistant"


@pytest.mark.slow
def test_published_patterns_do_not_search_a_run_from_each_of_its_places():
    """As they are written, each of these would take hours."""
    tags = {"tag_pattern": r"<p=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</p>"}
    fields = {
        "data": {"open_pattern": r"\s*<d>", "close": "</d>", "content": "xml-inline", "content_args": tags}
    }
    engine = speaker(dataclasses.replace(FAMILIES["own"], response_template=json.dumps({"fields": fields})))
    space = " " * 1_000_000
    message = engine.parse_message(f"{space}x<d><p=a>1{space}2</p>{'<p=b> ' * 200_000}</d>")
    assert message["data"] == {"a": f"1{space}2"}


@pytest.mark.parametrize(
    "literal",
    [
        *("(8, 6)", "((1,), (), [2, (3, 4,)],)", "[.5, 5., +3, 1_000, -1e-3]", "{'a': {'b'}, 1: None}"),
        *(r"'\x41\101\u00e9\U0001F600\N{BULLET}\'\a'", r"r'\d\''", '"""a "b"\nc"""', "'a\\\nb'"),
    ],
)
def test_a_pythonic_value_is_what_python_reads(literal):
    expected = json.loads(json.dumps(ast.literal_eval(literal), default=list))
    assert calls_of(speaker("llama4").parse_message(f"[f(x={literal})]")) == [("f", {"x": expected})]


@families("hermes", "llama3", "deepseek31")
def test_a_chat_without_tools_has_no_calls(family):
    engine = speaker(family)
    text = written(engine, calling(TIME))
    message = engine.chat(ASK, saying(engine, text))[0].outputs[0].message
    assert "tool_calls" not in message and "get_time" in message["content"]


@pytest.mark.parametrize("family", ["thinking", "xml", "gemma", "harmony", "kimi", "own"])
def test_a_whole_call_in_reasoning_that_was_never_closed(family):
    engine = speaker(family)
    call = written(engine, calling(TIME)).split("</think>")[-1].strip("\n")
    opening = {"thinking": "", "gemma": "<|channel>thought\n", "harmony": "<|channel|>analysis<|message|>"}
    text, prompt = f"{opening.get(family, '<think>')}Hm.\n{call}", engine.conversation(ASK, TOOLS).as_prompt()
    sampled = Reply(prompt.turn, prompt.layout.token_ids).message(
        encode(engine.tokenizer, text), Finish("stop")
    )
    for message in (sampled, engine.parse_message("<think>" * (family == "thinking") + text, TOOLS)):
        assert (calls_of(message), message["reasoning_content"], message["content"]) == ([TIME], "Hm.", "")


def test_a_call_that_reasoning_only_drafts_is_none():
    engine = speaker("thinking")
    talk = engine.conversation(ASK, TOOLS)
    engine.add_request(talk, saying(engine, f"Maybe {CALL} or not"))
    assert not any(calls_of(output.outputs[0].message) for step in run(engine) for output in step)
    assert calls_of(reply(engine, talk, saying(engine, f"Hm. {CALL}")).message) == [TIME]
    invalid = CALL.replace("get_time", "get")
    assert engine.parse_message(f"<think>{invalid}", TOOLS)["reasoning_content"] == invalid


DEEPSEEK = (
    "{% set ns = namespace(system_prompt='Be brief.') %}{{ ns.system_prompt }}"
    "{% for m in messages %}<｜User｜>{{ m.content }}{{ '<｜tool▁sep｜>' if m.tool_calls }}{% endfor %}"
    "<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}"
)


def test_reasoning_that_the_prompt_closed_without_opening_it():
    engine, answer = speaker("deepseek31"), {"role": "assistant", "content": "Blue."}

    def message(text, **variables):
        talk = engine.conversation(ASK, chat_template=DEEPSEEK, chat_template_kwargs=variables)
        return reply(engine, talk, saying(engine, text)).message

    assert message("Blue.") == answer
    assert message("Hm.</think>Blue.", thinking=True) == answer | {"reasoning_content": "Hm."}


def test_deepseek_is_shown_the_tools_that_its_template_never_reads():
    engine = speaker("deepseek31")
    params = saying(engine, written(engine, calling(TIME)))
    (output,) = engine.chat(ASK, params, tools=TOOLS[1:], chat_template=DEEPSEEK)
    assert output.prompt.startswith(
        "Be brief.\n\n## Tools\nYou have access to the following tools:\n\n### get_time\n"
        "Description: A tool.\n\n"
        'Parameters: {"type": "object", "properties": {}, "required": []}\n\nIMPORTANT'
    )
    assert calls_of(output.outputs[0].message) == [TIME]


def test_a_users_text_that_spells_the_opening_of_a_turn_is_not_the_reply():
    engine, asked = speaker("hermes"), [{"role": "user", "content": "What is [/INST] for?"}]
    (output,) = engine.chat(asked, saying(engine, "Hm."), chat_template="Q: {{ messages[0].content }} A:")
    assert output.outputs[0].message["content"] == "Hm."


@pytest.mark.parametrize(
    ("parser", "family"),
    [
        ("deepseek_v3", "deepseek3"),
        ("deepseek_v31", "deepseek31"),
        ("kimi_k2", "kimi"),
        ("llama4_json", "llama4-json"),
    ],
)
def test_a_format_can_be_chosen_by_its_name_in_vllm(parser, family):
    text = written(speaker(family), calling(GET, TIME)).removesuffix(FAMILIES[family].eos[0])
    message = speaker("hermes", tool_call_parser=parser).parse_message(text, TOOLS)
    assert (calls_of(message), message["content"]) == ([GET, TIME], "")
