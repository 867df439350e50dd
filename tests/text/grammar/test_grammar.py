import json
import random
import re
import time

import numpy as np
import pytest
from jsonschema import Draft202012Validator as Validator

from tests.text.grammar.walks import Model, allowed
from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm.errors import ConfigError, RequestError
from tpullm.text.grammar.compiler import MAX_CACHED_GRAMMARS, MAX_SOURCE_CHARACTERS, GrammarCompiler
from tpullm.weights.hub import locate

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "sizes": {"items": {"enum": [1, 10]}, "type": "array"},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=[write_byte_level_tokenizer, write_sentencepiece_tokenizer])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return Model(folder)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{2,4}-[a-f]+",
        r" (yes|no)\.",
        r"^é日?🙂$",
        r"\D\W\S",
        r"[^\w\s]{3}",
        r"[[&&a/]{2}",
        r"(?i)ab?",
        "</s><s>",
        "",
    ],
)
@pytest.mark.filterwarnings("ignore:Possible")
def test_regex_output_matches_in_python(model, pattern):
    for text in model.texts(model.compile("regex", pattern), 40):
        assert re.fullmatch(pattern, text) and re.fullmatch(pattern, text, re.ASCII), text


def test_every_choice_and_nothing_else_comes_out(model):
    choices = ["", "a", "ab", " lead", "x|y.*", 'q"\\/\n\x7f', "日本🙂", "</s>", "ﬁ the"]
    assert set(model.texts(model.compile("choice", json.dumps(choices)), 150)) == set(choices)


@pytest.mark.parametrize(
    "source",
    [
        'start: item  // <s> in a comment\nitem: DIGIT | "[" item ("," item)? "]"\nDIGIT: /[0-9]/',
        '\ufeff?start: /[0-9]/ -> digit\r\n  | "[" start ("," start)? "]"  // not ::= GBNF\r\n',
        'root ::= item # a comment\nitem ::= [0-9] | "[" item ("," item)? "]"',
    ],
)
def test_recursive_grammars(model, source):
    grammar = model.compile("grammar", source)
    assert all(isinstance(json.loads(text), int | list) for text in model.texts(grammar))
    assert model.accepts(grammar, "[[1,2],[3]]") and not model.accepts(grammar, "[[1]")


def test_gbnf_is_not_greedy_and_keeps_its_escapes(model):
    grammar = model.compile("grammar", r'root ::= [a-z]+ "ing" "\u00e9ab" [\u0041-\u0043]')
    assert model.accepts(grammar, "singingéabB")


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("json", '{"type": ', "line 1 column 10"),
        ("json", '{"minimum": NaN}', "NaN"),
        ("json", "[]", "schema object"),
        ("json", "false", "nsatisfiable"),
        ("json", '{"items": {"uniqueItems": true}}', '"uniqueItems" at #/items'),
        ("json", '{"minlength": 1}', 'Write "minLength"'),
        ("json", '{"type": "str"}', '"type"'),
        ("json", '{"required": true}', '"required"'),
        ("json", '{"enum": []}', '"enum"'),
        ("json", '{"items": [{}]}', "prefixItems"),
        ("json", '{"const": [1e999]}', '"const".*too large'),
        ("json", '{"type": "integer", "minimum": 1e30}', '"minimum".*20 digits'),
        ("json", '{"max_length": 1}', 'Write "maxLength"'),
        ("json", '{"requierd": ["a"]}', 'Write "required"'),
        ("json", '{"gt": 1}', 'Write "exclusiveMinimum"'),
        ("json", '{"format": "ipv4network"}', '"format"'),
        ("json", '{"propertyNames": {"enum": [1, 2]}}', '"propertyNames" at #.*keys are strings'),
        ("json", '{"anyOf": [{"$ref": "#"}, {}]}', "back to itself"),
        ("json", '{"properties": {"a": {}, "b": {}}, "maxProperties": 2}', '"maxProperties"'),
        pytest.param("json", json.dumps({"allOf": [{"anyOf": [{}] * 600}] * 3}), "steps", id="many cases"),
        ("json", '{"minItems": 10001}', '"minItems".*10,000'),
        ("json", '{"minLength": 1e999}', '"minLength"'),
        ("json", '{"minProperties": 2}', '"minProperties"'),
        ("json", '{"patternProperties": {"^(^a|b)": {}}}', '"patternProperties".*twice'),
        ("json", '{"x-guidance": {"lenient": true}}', '"x-guidance"'),
        ("json", '{"$ref": "other.json"}', "other.json"),
        ("json", '{"$ref": "#/default", "default": {"minlength": 1}}', "#/default"),
        ("json", '{"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}', "holds itself"),
        ("json", '{"oneOf": [{"type": "integer"}, {"type": "number"}]}', '"oneOf"'),
        ("json", '{"type": "integer", "minimum": 3, "maximum": 2}', "minimum"),
        ("json", '{"const": "\\ud800"}', "surrogate"),
        pytest.param("json", '{"items":' * 40 + "{}" + "}" * 40, "32 deep", id="deep"),
        pytest.param("json", "[" * 50_000, "not valid JSON", id="very deep"),
        pytest.param("regex", "a" * (MAX_SOURCE_CHARACTERS + 1), "200,000", id="long"),
        ("regex", r"\d(a", r"\\d\(a\n +\^\n.*unclosed"),
        ("regex", "(?=a)a", "look-ahead"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "a[^\\x00-\\x{10ffff}]", "unsatisfiable"),
        ("regex", "a*+a", "possessive"),
        ("regex", "a(?x: b\n c)", "verbose"),
        pytest.param("json", json.dumps({"anyOf": [{}] * 2001}), "2,000", id="many schemas"),
        ("regex", "[ab](a{1000}|b){1000}{1000}", "50,000"),
        ("grammar", 'start: "x" | A\nA: B{1000}\nB: (/a{1000}/ "b")~1000', "50,000"),
        pytest.param("regex", "[" * 10_000, "unclosed", id="open classes"),
        pytest.param("regex", "a?" * 5_001, "10,000", id="long pattern"),
        pytest.param("grammar", 'start: "a"\n' + '"\\' * 20_000, "2\\(", id="open strings"),
        ("choice", "[]", "non-empty"),
        ("choice", '["a", 1]', "strings"),
        pytest.param("choice", json.dumps(["a"] * 10_001), "10,000", id="many choices"),
        ("grammar", "start: missing", r"1\(8\).*missing"),
        ("grammar", 'start: "a" x\nx: x "b"', "unsatisfiable"),
        ("grammar", 'start: "a" x\nx: </s>', "</s> on line 2"),
        ("grammar", "start: <[0-5]>", "line 1"),
        ("grammar", 'start: %json {"type": "object"', "%json on line 1"),
        ("grammar", 'start: %json {"uniqueItems": true}', "uniqueItems"),
        ("grammar", "start: <|absent|>", "no token"),
        ("grammar", "start: x\nx[max_tokens=3]: /a*/", "max_tokens"),
        ("grammar", 'root ::= "a"\nb ::= ("c"', "line 2"),
        ("grammar", 'item ::= "a"', "root"),
        ("grammar", 'root ::= "a"\n  [z-a]', "line 2.*backwards"),
        ("grammar", 'root ::= x | "a" root\nx ::= x "b"', "can never end"),
        ("grammar", r'root ::= [^\x00-\U0010ffff] | "a" root', "no character"),
        ("grammar", r'root ::= "\d"', "not an escape"),
        ("grammar", r'root ::= "\ud800"', "surrogate"),
        ("grammar", 'root ::= "a" | *', "out of place"),
        ("grammar", 'root ::= ("a"{1000}){1000}', "50,000"),
        ("grammar", ' {"grammars": [{"lark_grammar": "start: /a{60000}|b/"}]}', "not Lark or GBNF"),
        pytest.param("grammar", "root ::= " + "(" * 5_000, "too deeply", id="open groups"),
    ],
)
def test_bad_constraints_are_refused_quickly(model, kind, source, message):
    start = time.process_time()
    with pytest.raises(RequestError, match=message):
        model.compile(kind, source)
    assert time.process_time() - start < 2


def test_masks_are_fresh_and_allow_only_text(model):
    matcher = model.compile("regex", "(?s:.+)").start()
    mask = matcher.mask()
    assert mask.dtype == np.uint32 and mask.shape == (13,)
    mask[:] = 0
    ids = allowed(matcher)
    assert len(ids) > 200 and max(ids) < model.tokenizer.vocab_size
    assert not set(ids) & {*model.tokenizer.special_token_ids, *model.eos}
    assert ids == [id_ for id_ in range(-1, 500) if matcher.accepted_prefix([id_])]


def test_a_model_with_fewer_ids_than_its_tokenizer(model):
    grammar = GrammarCompiler(model.tokenizer, 270, model.eos[:1]).compile("choice", '["Hello world"]')
    assert grammar.start().mask().shape == (9,)
    forced = grammar.start().forced_tokens()
    assert max(forced) < 270 and b"".join(map(model.tokenizer.token_bytes, forced)) == b"Hello world"


def test_illegal_tokens_and_looking_ahead_move_nothing(model):
    matcher = model.compile("regex", "[ab]c[de]?").start()
    before = allowed(matcher)
    for token_id in [*model.spell("c"), *model.eos, model.tokenizer.bos_token_id, 400, -1, 2**40]:
        assert not matcher.advance(token_id)
    assert matcher.accepted_prefix(model.spell("acx")) == 2
    assert matcher.accepted_prefix([*model.spell("a"), model.eos[0]]) == 1
    assert matcher.accepted_prefix([*model.spell("ac"), model.eos[1], *model.spell("d")]) == 3
    assert matcher.accepted_prefix([*model.spell("acd"), model.eos[0]]) == 4
    assert allowed(matcher) == before and matcher.error() is None


def test_rollback_restores_each_mask(model):
    grammar = model.compile("json", json.dumps(RECORD))
    for seed in range(5):
        rng, matcher, masks = random.Random(seed), grammar.start(), []
        while len(masks) < 400 and masks[-1:] != [sorted(model.eos)]:
            masks.append(ids := allowed(matcher))
            matcher.accepted_prefix(matcher.forced_tokens())
            assert matcher.advance(*rng.choices(ids, model.weights[ids].tolist()))
        while masks:
            count = min(len(masks), rng.randint(1, 4))
            matcher.rollback(count)
            assert allowed(matcher) == masks[-count]
            del masks[-count:]
        with pytest.raises(ValueError, match="1 tokens of 0"):
            matcher.rollback(1)


def test_forced_tokens_are_the_only_ones_in_their_masks(model):
    matcher = model.compile("regex", "Hello world: [0-9]").start()
    forced = matcher.forced_tokens()
    assert b"".join(map(model.tokenizer.token_bytes, forced)).startswith(b"Hello world:")
    assert len(forced) < len("Hello world:")
    for token_id in forced:
        assert allowed(matcher) == [token_id] and matcher.advance(token_id)


def test_a_dead_end_fails_the_matcher_and_no_other(model):
    grammar = model.compile("grammar", 'start: "a" | "b" x\nx: x "c"')
    matcher = grammar.start()
    matcher.advance(*model.spell("b"))
    assert allowed(matcher) == [] and "no token can continue" in matcher.error()
    assert not matcher.is_complete() and not matcher.advance(model.eos[0])
    assert matcher.forced_tokens() == [] and matcher.accepted_prefix(model.spell("c")) == 0
    assert model.accepts(grammar, "a")


def test_only_eos_follows_eos_until_it_is_rolled_back(model):
    matcher = model.compile("regex", "ab?").start()
    assert all(map(matcher.advance, [*model.spell("a"), *model.eos]))
    assert allowed(matcher) == sorted(model.eos) and not matcher.advance(*model.spell("b"))
    assert matcher.accepted_prefix([model.eos[0], *model.spell("b")]) == 1
    matcher.rollback(2)
    assert matcher.advance(*model.spell("b")) and matcher.accepted_prefix(model.eos) == 2


def test_the_cache_keeps_the_most_recently_used(model):
    kept, dropped = model.compile("regex", "kept"), model.compile("regex", "dropped")
    for number in range(MAX_CACHED_GRAMMARS):
        model.compile("regex", str(number))
        assert model.compile("regex", "kept") is kept
    assert model.compile("regex", "dropped") is not dropped


def test_an_eos_outside_the_vocabulary_is_refused(model):
    with pytest.raises(ConfigError, match=r"0 to 415.*\[416\]"):
        GrammarCompiler(model.tokenizer, 416, [416])


@pytest.mark.hub
def test_a_real_vocabulary():
    model = Model(locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False), vocab_size=49_200)
    model.weights[model.weights > 1] *= 300
    for text in model.texts(model.compile("json", json.dumps(RECORD)), 6):
        Validator(RECORD).validate(json.loads(text))
