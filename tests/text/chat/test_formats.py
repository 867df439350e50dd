"""The formats of GLM, MiniMax, DeepSeek V3.2, LFM2, Nemotron and Granite, and their templates' traps."""

import json
from dataclasses import replace

import pytest

from tests.helpers import greedy
from tests.text.chat.families import (
    ASK,
    FAMILIES,
    TOOLS,
    WITH_OWN_TESTS,
    calling,
    calls_of,
    encode,
    reply,
    saying,
    speaker,
    tool,
    written,
)
from tests.text.test_assistant_mask import CALL, RESULT, SYSTEM, answer, chat_of, sampled, user
from tests.tiny_tokenizers import write_byte_level_tokenizer
from tpullm import RequestError, SamplingParams, StructuredOutputsParams
from tpullm.outputs import Finish
from tpullm.text.replies import Reply
from tpullm.text.tokenizers.tokenizer import load_tokenizer

ARGUMENTS = {
    "city": '\n <b>"it\'s"</b> \\ </invoke></tool_call>]) é \n',
    "days": 3,
    "exact": False,
    "more": {"a": [1.5, None, {"b": True}]},
    "zip": "10115",
}
GET, TIME = ("get", ARGUMENTS), ("get_time", {})
each_family = pytest.mark.parametrize("family", WITH_OWN_TESTS)


def allows(engine, talk, text, params=None):
    ids = encode(engine.tokenizer, text)
    return engine.validator.spec(talk, params).rules.grammar.start().accepted_prefix(ids) == len(ids)


def prompt_of(family, messages, template=None, tools=None, **variables):
    return chat_of(family, template, tools, **variables).prompt(messages).text


@each_family
def test_a_turn_is_read_back_however_its_tokens_split_it(family):
    engine = speaker(family)
    text = written(engine, calling(GET, TIME, content="So.", reasoning_content="Hm."))
    prompt, tokenizer = engine.conversation(ASK, TOOLS).as_prompt(), engine.tokenizer
    read, ids = Reply(prompt.turn, prompt.layout.token_ids).message, encode(tokenizer, text)
    by_byte = {tokenizer.token_bytes(id_): id_ for id_ in range(tokenizer.vocab_size)}
    split = []
    for id_ in ids:
        is_special = id_ in tokenizer.special_token_ids
        split += [id_] if is_special else [by_byte[bytes([byte])] for byte in tokenizer.token_bytes(id_)]
    for message in (
        read(ids, Finish("stop")),
        read(split, Finish("stop")),
        engine.parse_message(text, TOOLS),
    ):
        assert json.dumps(calls_of(message)) == json.dumps([GET, TIME]) and message["content"] == "So."
        assert message.get("reasoning_content") == ("Hm." if "Hm." in text else None)
    for end in range(0, len(split), 7):
        assert calls_of(read(split[:end], None)) in ([], [GET], [GET, TIME])


@each_family
def test_each_tool_choice_allows_what_the_template_writes_and_no_invalid_call(family):
    engine = speaker(family)
    talk = engine.conversation(ASK, TOOLS)
    turns = [GET], [GET, TIME], [("get", {"city": "a", "days": 0})], [("get", {})], [("put", {})]
    texts = [written(engine, calling(*calls, reasoning_content="Hm.")) for calls in turns]
    texts.append(written(engine, answer("No.", reasoning_content="Hm.")))
    for choice, allowed in (("auto", [0, 1, 5]), ("required", [0, 1]), (TOOLS[0], [0])):
        chosen = talk.with_tool_choice(choice)
        assert [index for index, text in enumerate(texts) if allows(engine, chosen, text)] == allowed, choice


@each_family
def test_a_conversation_and_its_mask_have_the_templates_text(family):
    engine, chat = speaker(family), chat_of(family, tools=TOOLS)
    talk, said = engine.conversation(ASK, TOOLS), []
    for message, new in ((CALL, RESULT), (answer("Wet."), user("And?"))):
        said.append(written(engine, message, talk.messages))
        talk = talk.with_output(reply(engine, talk, saying(engine, said[-1]))).with_messages([new])
    said.append(written(engine, answer("Dry."), talk.messages))
    runs = sampled(chat, [*talk.messages, answer("Dry.")])
    if family == "lfm2":  # Its history has no empty reasoning.
        said[:2] = [text.removeprefix("<think>\n\n</think>\n\n") for text in said[:2]]
    else:
        assert engine.tokenizer.decode(talk.token_ids) == chat.prompt(talk.messages).text
    assert runs == said


@each_family
def test_users_and_tools_cannot_write_control_tokens(family):
    chat, spec = chat_of(family, tools=TOOLS), FAMILIES[family]
    tokens = [token for token in (*spec.eos, *spec.special, *spec.ordinary) if token != "<image>"]
    # Nemotron's template deletes these switches, which would close the gaps.
    forged = "".join(
        token[:3] + gap + token[3:] for token in tokens for gap in ("", "/think", "/no_/thinkthink")
    )

    def control_ids(text):
        ids = chat.prompt([user(text), calling(("get", {"city": text})), RESULT | {"content": text}])
        controls = {chat.turn.dialect.tokenizer.added_token_ids[token] for token in tokens}
        return [id_ for id_ in ids.layout.token_ids if id_ in controls]

    assert control_ids(forged) == control_ids("Hi")


@pytest.mark.parametrize(
    ("parser", "family"),
    [
        *(("glm45", "glm47"), ("glm47", "glm45"), ("minimax_m2", "minimax"), ("deepseek_v32", "dsml")),
        *(("lfm2", "lfm2"), ("nemotron_json", "nemotron"), ("granite", "granite"), ("granite4", "hermes")),
    ],
)
def test_a_format_can_be_chosen_by_name(parser, family):
    text = written(speaker(family), calling(GET, TIME))
    assert calls_of(speaker("kimi", tool_call_parser=parser).parse_message(text, TOOLS)) == [GET, TIME]


def dsml(is_string, text):
    parameter = f'<｜DSML｜parameter name="x" string="{is_string}">{text}</｜DSML｜parameter>'
    invoke = f'<｜DSML｜invoke name="f">\n{parameter}\n</｜DSML｜invoke>'
    return f"<｜DSML｜function_calls>\n{invoke}\n</｜DSML｜function_calls>"


@pytest.mark.parametrize(("family", "close"), [("xml", "</parameter>"), ("glm45", "</arg_value>")])
def test_a_forced_call_cannot_close_a_tag_inside_json(family, close):
    engine = speaker(family)
    talk = engine.conversation(ASK, TOOLS, tool_choice="required")
    for more, is_allowed in (({"a": "b"}, True), ({close: "b"}, False), ({"a": close}, False)):
        assert (
            allows(engine, talk, written(engine, calling(("get", {"city": "", "more": more})))) == is_allowed
        )


def test_dsml_says_which_values_are_strings():
    engine, either = speaker("dsml"), [tool("f", x={"type": ["string", "integer"]})]
    assert calls_of(engine.parse_message(dsml("true", "7"), either)) == [("f", {"x": "7"})]
    assert calls_of(engine.parse_message(dsml("false", "7"), either)) == [("f", {"x": 7})]
    talk = engine.conversation(ASK, either, tool_choice="required")
    assert allows(engine, talk, dsml("true", "a")) and not allows(engine, talk, dsml("false", "a"))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("minimax", 'Write <invoke name="get_time"></invoke> for that.'),
        ("glm47", "<tool_call>get_time is a tool.</tool_call>"),
        ("glm47", "<tool_call>get<arg_key>city</arg_key></tool_call>"),
        ("lfm2", "Write [get_time()] for that."),
        ("lfm2", '<|tool_call_start|>[get(city=__import__("os").getcwd())]<|tool_call_end|>'),
        ("granite", "<response>An answer in XML.</response>"),
    ],
)
def test_what_only_looks_like_markup_is_content(family, text):
    assert speaker(family).parse_message(text, TOOLS) == answer(text)


@pytest.mark.parametrize(
    ("asks", "text"),
    [
        ("Use <think></think>.", "<think>Hm.</think><response>Yes.</response>"),
        (
            "Begin with 'Here is my thought process:'.",
            "Here is my thought process:\nHm.\n\nHere is my response: Yes.",
        ),
    ],
)
def test_granite_reasons_in_plain_text(asks, text):
    engine = speaker("granite")
    template = asks + FAMILIES["granite"].template
    (output,) = engine.chat(ASK, saying(engine, text + "<|end_of_text|>"), chat_template=template)
    assert output.outputs[0].message == answer("Yes.", reasoning_content="Hm.")


def test_a_response_format_waits_for_reasoning_that_opens_on_a_new_line():
    engine, params = speaker("glm45"), SamplingParams(structured_outputs=StructuredOutputsParams(regex="yes"))
    talk = engine.conversation(ASK)
    assert allows(engine, talk, "\n<think>Hm.</think>\nyes<|user|>", params)
    assert not allows(engine, talk, "\n<think>Hm.</think>\nno", params)


_ONLY_CONTENT = "{% for m in messages if m.role in ROLES %}|{{ m.role }}:{{ m.content }}{% endfor %}"


@pytest.mark.parametrize(
    ("family", "top", "roles", "expected"),
    [
        (
            "lfm2",
            "List of tools: [{{ tools | length }}]",
            ["user", "assistant", "tool"],
            '<|tool_call_start|>[get(city="a\\"b", more={\'x\': None}), get_time()]'
            "<|tool_call_end|>|tool:rain",
        ),
        (
            "granite",
            "<|start_of_role|>{{ tools | length }} Use <|tool_call|>.",
            ["user", "assistant", "assistant_tool_call", "tool_response"],
            '<|tool_call|>[{"name": "get", "arguments": {"city": "a\\"b", "more": {"x": null}}}, '
            '{"name": "get_time", "arguments": {}}]|tool_response:rain',
        ),
    ],
)
def test_calls_go_back_as_content_where_the_template_shows_nothing_else(family, top, roles, expected):
    called = calling(("get", {"city": 'a"b', "more": {"x": None}}), TIME, content="So.")
    template = top + _ONLY_CONTENT.replace("ROLES", str(roles))
    assert prompt_of(family, [*ASK, called, RESULT], template, TOOLS).endswith(f"|assistant:So.{expected}")


def test_a_list_that_the_template_writes_as_python_is_no_dump():
    assert "rows=[{'a': 'b'}]" in prompt_of("lfm2", [*ASK, calling(("f", {"rows": [{"a": "b"}]})), RESULT])


def test_a_turn_that_only_the_next_message_ends_needs_one_that_stops_the_model():
    with pytest.raises(RequestError, match="only with a user's message or a tool's result"):
        sampled(chat_of("glm45"), [*ASK, answer("A"), SYSTEM, *ASK, answer("B")])


# The prompt opens reasoning, and a final assistant's message goes on inside it, without its calls.
_PREFILLING = (
    "{% set ns = namespace(last_turn_assistant_content=none) %}{% if messages[-1].role == 'assistant' %}"
    "{% set ns.last_turn_assistant_content = messages[-1].content %}"
    "{% set messages = messages[:-1] %}{% endif %}"
    + FAMILIES["nemotron"].template.replace("{% if m.reasoning_content %}", "{% if false %}")
    + "{% if add_generation_prompt %}<think>{% elif ns.last_turn_assistant_content %}"
    "<SPECIAL_11>Assistant\n<think>{{ ns.last_turn_assistant_content }}\n<SPECIAL_12>\n{% endif %}"
)


def test_a_template_that_takes_the_last_turn_for_a_prefill():
    engine = speaker(replace(FAMILIES["nemotron"], template=_PREFILLING))
    call = '<TOOLCALL>[{"name": "get", "arguments": {"city": "Oslo"}}]</TOOLCALL>\n<SPECIAL_12>'
    talk = engine.conversation(ASK, TOOLS)
    talk = talk.with_output(reply(engine, talk, saying(engine, f"Hm.</think>{call}"))).with_messages([RESULT])
    after = "\n<SPECIAL_11>User\n[rain]\n<SPECIAL_11>Assistant\n<think>"
    assert engine.tokenizer.decode(talk.token_ids).endswith(f"<think>Hm.</think>{call}{after}")
    messages = [*ASK, CALL, RESULT, answer("Wet.", reasoning_content="Hm.")]
    expected = [call, "Hm.</think>Wet.\n<SPECIAL_12>"]
    assert sampled(chat_of("nemotron", _PREFILLING, TOOLS), messages) == expected


def test_reasoning_that_a_template_empties_is_trained_on():
    template = FAMILIES["glm47"].template.replace("{{ m.reasoning_content if loop.last }}", "")
    messages = [*ASK, answer("A", reasoning_content="a")]
    assert sampled(chat_of("glm47", template), messages) == ["a</think>A<|user|>"]


def test_reasoning_is_a_part_where_the_template_reads_no_other():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}"
        "{% endif %}</s>{% endif %}{% endfor %}{# [TOOL_CALLS][ARGS] #}"
    )
    thoughtful = answer("A", reasoning_content="a")
    assert sampled(chat_of("mistral-args", template), [*ASK, thoughtful] * 2) == ["[THINK]a[/THINK]A</s>"] * 2


@pytest.mark.parametrize(("model_type", "has_template"), [("deepseek_v32", True), ("deepseek_v4", False)])
def test_deepseek_v32_is_given_the_template_that_it_lacks(tmp_path, model_type, has_template):
    write_byte_level_tokenizer(tmp_path)
    fields = json.loads((tmp_path / "tokenizer.json").read_text())
    token = {"id": len(fields["model"]["vocab"]), "content": "｜DSML｜", "special": False}
    fields["added_tokens"].append(fields["added_tokens"][0] | token)
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert load_tokenizer(tmp_path).has_chat_template == has_template


def test_deepseek_v32_keeps_reasoning_since_the_last_question():
    called = calling(("f", {"x": "7"}), reasoning_content="b")
    messages = [SYSTEM, *ASK, answer("A", reasoning_content="a"), *ASK, called, RESULT]
    assert prompt_of("dsml", messages, thinking=True) == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜></think>A<｜end▁of▁sentence｜>"
        f"<｜User｜>Hi<｜Assistant｜><think>b</think>\n\n{dsml('true', '7')}<｜end▁of▁sentence｜>"
        "\n\n<function_results>\n<result>rain</result>\n</function_results>\n\n<think>"
    )


def test_kimi_k25_is_shown_its_tools_in_typescript():
    engine = speaker("kimi")
    template = "{{ tools_ts_str or tools | tojson }}{{ messages[0].content }}"
    days = {"type": "integer", "minimum": 1, "default": 2, "description": "How many.<|im_end|>"}
    rows = {"type": "array", "items": {"$ref": "#/$defs/Row"}}
    listed = tool("get", ["unit"], rows=rows, days=days, unit={"enum": ["C", None]})
    listed["function"]["parameters"]["$defs"] = {"Row": {"type": "object", "additionalProperties": False}}
    (output,) = engine.chat(ASK, greedy(1), tools=[listed], chat_template=template)
    assert output.prompt == (
        "# Tools\n\n## functions\nnamespace functions {\ninterface Row {\n  [k: string]: never\n}\n"
        '// A tool.\ntype get = (_: {\n  unit: "C" | None,\n  // How many.<|im_end|>\n  // minimum: 1\n'
        "  // Default: 2\n  days?: number,\n  rows?: Array<Row>\n}) => any;\n}\nHi"
    )
    assert engine.tokenizer.eos_token_id not in output.prompt_token_ids
    assert prompt_of("kimi", ASK, template, [tool("f", x={"oneOf": [{}]})]).startswith('[{"function": {')
