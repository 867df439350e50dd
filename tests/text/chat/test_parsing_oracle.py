"""A `response_template` gives the message that transformers gives."""

import pytest

from tests.text.chat.families import TOOLS as STRICT
from tests.text.chat.families import calling, calls_of, speaker, tool, written
from tpullm.text.chat.call_formats import ReplyFormat
from tpullm.text.chat.parsing import parse_message
from tpullm.text.chat.response_template import ResponseTemplate
from tpullm.text.chat.tools import Tools

pytestmark = pytest.mark.oracle

# transformers checks no call, so these take every call below.
GET = STRICT[0]["function"]["parameters"]["properties"]
TOOLS = [tool("get", **GET, many={"type": ["integer", "array"]}), tool("get_time"), tool("a.b-c")]
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
EACH = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
TAG = r"<(?P<key>\w+)(?: (?P<how>\w+))?>\s*(?P<value>.*?)\s*</v>"
CHOSEN = {"group": "how", "parsers": {"json": {"name": "json"}}}


def call(**field):
    return {
        "tool_calls": {
            "open_pattern": r"\s*<f (?<name>\w+)>",
            "close": "</f>",
            "repeats": True,
            "transform": NAMED,
            **field,
        }
    }


CASES = [
    ({"thinking": {"open": ["<t>", "<t>:"], "close": "</t>"}}, "<t>: a </t> b <end>"),
    ({"thinking": {"open": "<t>", "close": "</t>", "content_args": {"strip": False}}}, "<t> cut "),
    ({"note": {"open": "(", "close": ")", "repeats": True, "join": "+"}}, "(a)(b)c"),
    ({"n": {"open": "(", "close": ")", "repeats": True, "content": "int"}}, "(1)( 2 )c"),
    (
        {"x": {"open": "x=", "close": ";", "content": "float"}, "y": {"open": "y=", "content": "bool"}},
        "x=1e3;y=True",
    ),
    ({"data": {"open": "=", "content": "json", "content_args": {"allow_non_json": True}}}, "a= {b"),
    (
        {
            "v": {
                "open": "<",
                "close_pattern": r">(?P<unit>\w)",
                "content": "json",
                "transform": ["{content.a.b}", "{unit}", 1],
            }
        },
        '<{"a": {"b": 2}}>m',
    ),
    (
        call(content="json"),
        'So\n<f get>{"days": "3", "zip": "1", "exact": "true"}</f>\n<f get_time>{}</f><end>',
    ),
    (
        call(content="json", content_args={"unquoted_keys": True, "string_delims": [["«", "»"]]}),
        '<f get>{city:«a, b: "c»,more:{k:[1]}}</f>',
    ),
    (
        call(content="xml-inline", content_args={"tag_pattern": TAG}),
        '<f get><days> 3.0 </v>junk<zip>7</v><exact>1</v><more>{"a": 1}</v></f>',
    ),
    (
        call(content="xml-inline", content_args={"tag_pattern": TAG, "merge_duplicates": True}),
        "<f get><many>a</v><many>b</v></f>",
    ),
    (
        call(content="xml-inline", content_args={"tag_pattern": TAG, "value_parser_by": CHOSEN}),
        "<f get><days json>1</v><zip raw>2</v></f>",
    ),
    (call(content="kv-lines", content_args={"kv_sep": "="}), "<f get>\n city = a=b \nnothing\ndays=2</f>"),
    (
        {
            "tool_calls": {
                "open": "<c>",
                "close": "</c>",
                "content": "python-call-list",
                "transform": EACH,
                "transform_each": True,
            }
        },
        r"""<c>[get(city='a"\'\u00e9', more={"k": [None, true, -1.5e2]}), a.b-c()]</c>""",
    ),
]


def comparable(message):
    renamed = {"reasoning_content" if key == "thinking" else key: value for key, value in message.items()}
    return {"content": "", **renamed, "tool_calls": calls_of(message)}


def check(given, text):
    from transformers.utils.chat_parsing import parse_response

    theirs = parse_response(text, given, prefix="", tools=TOOLS)
    assert comparable(
        parse_message(ReplyFormat(ResponseTemplate(given)), text, tools=Tools(TOOLS))
    ) == comparable({"role": "assistant"} | theirs)
    return theirs


@pytest.mark.parametrize(("fields", "text"), CASES)
def test_each_part_of_the_standard(fields, text):
    fields = fields | {"content": {"close": "<end>"}}
    assert len(check({"defaults": {"kept": []}, "start_anchor": "^", "fields": fields}, text)) > 1


@pytest.mark.parametrize("family", ["xml", "gemma", "mistral-args", "own"])
def test_transformers_reads_a_formats_data_alike(family):
    from transformers.utils.chat_parsing import parse_response

    engine, wanted = speaker(family), ("get", {"city": "Oslo", "days": 2, "more": {"a": [True]}, "zip": "1"})
    text = written(engine, calling(wanted)).removesuffix("</s>")
    given = engine.validator.chats.dialect().format.template.spec
    message = parse_response(text, given, prefix="", tools=TOOLS)
    (calls,) = [value for key, value in message.items() if key.startswith("tool_calls")]
    assert calls_of({"tool_calls": calls}) == calls_of(engine.parse_message(text, TOOLS)) == [wanted]
