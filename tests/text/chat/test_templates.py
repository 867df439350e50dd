import copy
import json

import pytest

from tests.text.folders import edit_config
from tests.tiny_tokenizers import write_byte_level_tokenizer
from tpullm.errors import RequestError
from tpullm.text.tokenizers.tokenizer import load_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
EMPTY = [{"role": "user", "content": ""}]  # For templates that show no message.
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]}]
TOOLS = [{"type": "function", "function": {"name": "<é>", "a": 1}}]


@pytest.fixture
def folder(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    return tmp_path


def render(folder, messages=HELLO, **options):
    return load_tokenizer(folder).apply_chat_template(messages, tokenize=False, **options)


def test_a_chat_has_the_templates_tokens_and_one_bos(folder):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)
    assert ids == tokenizer.encode("user: Hello</s>\nassistant:")


def test_tools_and_calls_are_written_as_plain_json(folder):
    text = render(folder, [{"role": "assistant", "content": None, "tool_calls": TOOLS}], tools=TOOLS)
    written = '[{"type": "function", "function": {"name": "<é>", "a": 1}}]'
    assert text == f"<s>tools: {written}\nassistant: {written}</s>\n"


def test_each_place_for_a_template_wins_over_the_older_ones(folder):
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools | length }}"},
    ]
    edit_config(folder, chat_template=named)
    assert [render(folder, EMPTY), render(folder, EMPTY, tools=[]), render(folder, EMPTY, tools=TOOLS)] == [
        "plain",
        "plain",
        "1",
    ]
    assert render(folder, EMPTY, tools=TOOLS, chat_template="tool_use") == "1"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert render(folder, EMPTY) == "json"
    (folder / "chat_template.jinja").write_bytes("\ufeff{% if true %}\r\njin\r\nja{% endif %}\r\n".encode())
    assert render(folder, EMPTY) == "jin\nja"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].type }}")
    assert render(folder, EMPTY, tools=TOOLS) == "function"


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}",
        "{{ '' + messages[0].content }}",
        "{{ messages[0].content | map(attribute='text') | join('\\n') }}",
    ],
)
def test_either_form_of_content_suits_either_kind_of_template(folder, template):
    assert [render(folder, m, chat_template=template) for m in (HELLO, PARTS)] == ["Hello", "Hel\nlo"]


def test_continuing_the_final_message(folder):
    messages = [*HELLO, {"role": "assistant", "content": "Hello "}]
    before = copy.deepcopy(messages)
    assert render(folder, messages, continue_final_message=True) == "<s>user: Hello</s>\nassistant: Hello "
    trims = "{{ messages[-1].content | trim }}{{ eos_token }}"
    assert render(folder, messages[1:], continue_final_message=True, chat_template=trims) == "Hello"
    assert render(folder, PARTS, continue_final_message=True) == "<s>user: Hel\nlo"
    assert messages == before


@pytest.mark.parametrize("name", ["reasoning_content", "thinking"])
def test_continuing_the_reasoning(folder, name):
    messages = [*HELLO, {"role": "assistant", "content": None, "reasoning_content": "Let me"}]
    template = f"<think>{{{{ messages[-1].{name} }}}}</think>{{{{ messages[-1].content }}}}"
    options = {"continue_final_message": "reasoning_content"}
    assert render(folder, messages[1:], chat_template=template, **options) == "<think>Let me"
    with pytest.raises(RequestError, match="leaves the final message out, or its reasoning_content"):
        render(folder, messages, **options)


def test_the_dialect(folder):
    template = (
        "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}{% endif %}"
        "{% generation %}{{ n }}{% endgeneration %}{% endfor %}{{ strftime_now('%Y') | length }}{{ think }}"
    )
    assert render(folder, EMPTY, chat_template=template, think=False) == "024False"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "non-empty list"),
        (HELLO[0], {}, "non-empty list"),
        (["Hello"], {}, r"messages\[0\] is a str"),
        ([{"content": "a"}], {}, "role None"),
        ([{"role": "user", "text": "a"}], {}, 'no "content"'),
        ([{"role": "user", "content": 3}], {}, "is a int"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "Give a part"),
        *(
            ([{"role": "user", "content": [{"type": kind, kind: object()}]}], {}, f"'{kind}'.*only text")
            for kind in ("input_audio", "video")
        ),
        (HELLO, {"tools": TOOLS[0]}, "list of JSON-schema"),
        (HELLO, {"tools": [print]}, r"tools\[0\]"),
        (HELLO, {"tools": TOOLS, "chat_template": "no tools {{ messages }}"}, "never reads `tools`"),
        (HELLO, {"extra": object()}, "only JSON values"),
        (HELLO, {"add_generation_prompt": True, "continue_final_message": True}, "only one"),
        (HELLO, {"continue_final_message": True, "chat_template": "{{ 1 }}"}, "no place for messages"),
        (HELLO, {"continue_final_message": "reasoning_content"}, "has no reasoning_content"),
        ([{"role": "user", "content": None}], {}, 'no "content"'),
        ([{"role": "assistant", "content": None, "function_call": {"name": "f"}}], {}, 'no "content"'),
        ([{"role": "assistant", "tool_calls": {"name": "f"}}], {}, "Give a list of dicts"),
        (HELLO, {"chat_template": "{% break %}"}, "not valid Jinja: 'break' outside loop"),
        (HELLO, {"chat_template": "{{" + "(" * 500 + "1" + ")" * 500 + "}}"}, "nested too deeply"),
        (HELLO, {"chat_template": "{{ 1 }}" + " " * 200_000}, "limit is 200,000"),
        (HELLO, {"chat_template": "template.jinja"}, "neither Jinja source"),
        (HELLO, {"chat_template": "\n{% if %}"}, "line 2"),
        (HELLO, {"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "Roles must alternate"),
        (HELLO, {"chat_template": "{{ 1 + messages }}"}, "TypeError"),
        (HELLO, {"chat_template": "{{ messages.append(1) }}"}, "SecurityError"),
        (HELLO, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "SecurityError"),
    ],
)
def test_refusals_name_their_cause(folder, messages, options, message):
    with pytest.raises(RequestError, match=message):
        render(folder, messages, **options)


def test_a_model_without_a_template(folder):
    edit_config(folder, chat_template=...)
    with pytest.raises(RequestError, match="no chat template"):
        render(folder)
