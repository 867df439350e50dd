"""Each template here wants one form of a message, and fails on the others or drops them."""

import copy
import json

import pytest

from tpullm.errors import RequestError
from tpullm.text.chat.templates import ChatTemplates

pytestmark = pytest.mark.filterwarnings("error")

ARGUMENTS = {"city": "Zürich", "days": 2}
WRITTEN = '{"city": "Zürich", "days": 2}'
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
CALLS = "{% for call in m.tool_calls %}BODY{% endfor %}"
STRINGS_ONLY = "{% if m.content is string %}{{ m.content }}{% endif %}"
KNOWN_ROLES = "{% if m.role in ['system', 'user'] %}{{ m.role }}: {{ m.content }};{% endif %}"


def render(body, *messages):
    """`body` is the template for one message, `m`."""
    templates = ChatTemplates({"default": "{% for m in messages %}" + body + "{% endfor %}"})
    before = copy.deepcopy(messages)
    flags = {"add_generation_prompt": False, "continue_final_message": False}
    text = templates.render(messages, tools=None, chat_template=None, variables={}, **flags)
    assert messages == before
    return text


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def calling(*arguments, content=None):
    calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in arguments]
    return said("assistant", content, tool_calls=calls)


@pytest.mark.parametrize(
    "result",
    [["Paris", "Rome"], {"a": [1.5, None]}, 0, False, [], {}, [{"type": "text", "text": "a", "score": 1}]],
    ids=str,
)
def test_a_tools_data_is_given_as_it_is_or_as_json_where_that_would_be_lost(result):
    message = said("tool", result)
    assert render("{{ m.content }}", message) == str(result)
    for body in ("{{ m.content | tojson }}", STRINGS_ONLY, "{{ '' + m.content }}"):
        assert render(body, message) == json.dumps(result)


def test_a_template_may_pick_one_field_of_a_tools_data():
    assert render("{{ m.content.value }}", said("tool", {"unit": "km", "value": 3})) == "3"


@pytest.mark.parametrize("given", [ARGUMENTS, json.dumps(ARGUMENTS, separators=(",", ":"))], ids=type)
@pytest.mark.parametrize("body", ["{{ ARGS | tojson }}", "{{ ARGS }}", "{{ '' + ARGS }}"])
def test_arguments_are_encoded_once(body, given):
    template = CALLS.replace("BODY", body)
    assert render(template.replace("ARGS", "call.function.arguments"), calling(given)) == WRITTEN
    flat = said("assistant", None, tool_calls=[{"name": "f", "arguments": given}])
    assert render(template.replace("ARGS", "call.arguments"), flat) == WRITTEN


def test_arguments_that_are_empty_or_malformed():
    encodes, prints = (
        CALLS.replace("BODY", f"{{{{ call.function.arguments{f} }}}}") for f in ("|tojson", "")
    )
    assert render(encodes, calling("")) == "{}"
    assert render(prints, calling('{"ci')) == '{"ci'
    with pytest.raises(RequestError, match=r"messages\[0\]\['tool_calls'\]\[0\].*not a JSON object"):
        render(encodes, calling('{"ci'))


@pytest.mark.parametrize("content", [None, ""])
@pytest.mark.parametrize(
    "body",
    ["{{ m.content }}CALLS", "{{ '' + m.content }}CALLS", "{% if m.content is none %}CALLS{% endif %}"],
)
def test_a_call_without_content(body, content):
    calls = CALLS.replace("BODY", "{{ call.function.arguments | tojson }}")
    assert render(body.replace("CALLS", calls), calling(ARGUMENTS, content=content)) == WRITTEN


def test_null_content_and_an_empty_list_of_calls():
    body = "{{ '[' + m.content + ']' }}{% if 'tool_calls' in m %}calls{% endif %}"
    messages = said("assistant", None), said("tool", None), said("assistant", "a", tool_calls=[])
    assert render(body, *messages) == "[][][a]"


@pytest.mark.parametrize(
    ("others", "text"),
    [("PARTS", "onetwo"), ("{{ m.content[0].text }}", "one\ntwo"), ("{{ m.content }}", "one\ntwo")],
)
def test_parts_are_joined_for_a_role_whose_parts_the_template_cannot_show(others, text):
    body = (
        "{% if m.content is string %}{{ m.content }}{% elif m.role == 'user' %}PARTS"
        f"{{% else %}}{others}{{% endif %}}"
    ).replace("PARTS", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    for role in ("system", "assistant", "tool"):
        assert render(body, said(role, PARTS), said("user", PARTS)) == text + "onetwo"


def test_a_developer_message_is_shown_or_refused():
    messages = said("developer", "a"), said("user", "a")
    assert render("{{ m.role }}: {{ m.content }};", *messages) == "developer: a;user: a;"
    objects = KNOWN_ROLES.replace("{% endif %}", "{% else %}{{ raise_exception('Bad role') }}{% endif %}")
    assert render(KNOWN_ROLES, *messages) == render(objects, *messages) == "system: a;user: a;"
    only_first = "{% if m.role == 'user' or loop.first %}{{ m.content }}{% endif %}"
    with pytest.raises(RequestError, match=r"no place for messages\[1\], whose role is 'developer'"):
        render(only_first, *messages[::-1])
    with pytest.raises(RequestError, match="no place for .*'User'"):
        render(KNOWN_ROLES, said("User", "a"))


@pytest.mark.parametrize("content", ["a", PARTS], ids=type)
@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_message_that_would_be_left_out_is_refused(role, content):
    with pytest.raises(RequestError, match=rf"no place for messages\[0\], whose role is '{role}'"):
        render("{{ m.content if loop.last }}", said(role, content), said("user", "b"))


@pytest.mark.parametrize("arguments", [{}, None])
def test_a_call_or_an_empty_result_that_would_be_left_out_is_refused(arguments):
    with pytest.raises(RequestError, match=r"no place for messages\[0\]\['tool_calls'\]\[1\]"):
        render("{{ m.tool_calls[0].function | tojson }}", calling(ARGUMENTS, arguments))
    with pytest.raises(RequestError, match="no place for .*'tool'"):
        render(KNOWN_ROLES, said("tool", ""))


def test_reasoning_and_the_words_beside_a_call_may_be_left_out():
    assert render("{{ m.content.split('</think>')[-1] }}", said("assistant", "<think>a</think>b")) == "b"
    assert render("{{ m.content.split('<think>')[0] }}", said("assistant", "b<think>a")) == "b"
    assert render("{{ m.content }}", said("assistant", "b", reasoning_content="a")) == "b"
    calls = CALLS.replace("BODY", "{{ call.function.arguments | tojson }}")
    assert render(calls, calling(ARGUMENTS, content="Let me see.")) == WRITTEN


def test_a_users_parts_are_joined_where_the_template_would_print_their_list():
    body = "{{ m.content if m.content is string or not loop.last else m.content[0].text }}"
    assert render(body, said("user", PARTS), said("user", "!")) == "one\ntwo!"


def test_a_refusal_is_the_assistants_text():
    messages = said("assistant", None, refusal="a"), said("assistant", [{"type": "refusal", "refusal": "b"}])
    assert render("{{ m.content }}", *messages) == "ab"


def test_a_result_without_an_id_answers_the_first_open_call():
    asks = calling({}, {}, {})
    for call, id_ in zip(asks["tool_calls"], "abc", strict=True):
        call["id"] = id_
    results = said("tool", "1"), said("tool", "2", tool_call_id="a"), said("tool", "3"), said("tool", "4")
    body = "{{ m.tool_call_id }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }};"
    assert render(body, asks, *results).endswith(";b1;a2;c3;4;")
