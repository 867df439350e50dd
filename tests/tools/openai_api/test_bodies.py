"""OpenAI's request bodies and their responses, with no file in between."""

import re
import unicodedata
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.chat.families import ASK, FAMILIES, encode, saying, speaker, tool
from tpullm import RequestError, SamplingParams
from tpullm.engine.drivers.generation import as_completed
from tpullm.outputs import Logprob
from tpullm.tools.openai_api.bodies import read_request
from tpullm.tools.openai_api.fields import CHAT, COMPLETIONS, KEYS, read_fields
from tpullm.tools.openai_api.logprobs import prompt_columns
from tpullm.tools.openai_api.request import Heading, Target

SEEDED = SamplingParams(seed=1, max_tokens=6)


@pytest.fixture(scope="module")
def engine():
    return speaker("hermes")


def job_of(engine, url, defaults=SEEDED, **body):
    return read_request(url, read_fields(url, body), Target(engine.core.model, engine.validator, defaults))


def answer(engine, url, defaults=SEEDED, **body):
    job = job_of(engine, url, defaults, **body)
    outputs = dict(as_completed(engine, enumerate(job.specs)))
    return job.respond(Heading("id", 0, "toy"), [outputs[index] for index in sorted(outputs)])


def test_fields_that_change_no_answer_are_taken(engine):
    inert = {
        **{"safety_identifier": "a", "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}},
        **{"modalities": ["text"], "verbosity": "medium", "stream_options": {"include_usage": True}},
        **{"prediction": {"type": "content", "content": "a"}, "best_of": 1, "suffix": "", "audio": None},
    }
    for url, body in ((CHAT, {"messages": ASK}), (COMPLETIONS, {"prompt": "a"})):
        assert answer(engine, url, **body, **inert) == answer(engine, url, **body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"modalities": ["text", "audio"]}, "writes only text"),
        ({"verbosity": "low"}, "ask for the length"),
        ({"functions": [{"name": "a"}]}, "use tools"),
        ({"max_new_tokens": 1}, "use max_tokens"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "a function of one string"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "type": "array"}}},
            "schema",
        ),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "contradicts"),
    ],
)
def test_a_field_that_would_not_be_followed_is_refused(engine, body, cause):
    with pytest.raises(RequestError, match=cause):
        job_of(engine, CHAT, messages=ASK, **body)


def test_a_top_p_of_zero_is_greedy(engine):
    greedy = answer(engine, COMPLETIONS, prompt="a", temperature=0)
    assert (
        answer(engine, COMPLETIONS, prompt="a", top_p=0.0)
        == greedy
        != answer(engine, COMPLETIONS, prompt="a")
    )


def test_best_of_keeps_the_likeliest_samples(engine):
    samples = engine.generate("a", replace(SEEDED, n=6, logprobs=0))[0].outputs
    ranked = sorted(samples, key=lambda sample: -sample.cumulative_logprob / len(sample.token_ids))
    assert ranked[:2] != samples[:2]
    response = answer(engine, COMPLETIONS, prompt="a", n=2, best_of=6)
    assert [(choice["index"], choice["text"], choice["logprobs"]) for choice in response["choices"]] == [
        (index, sample.text, None) for index, sample in enumerate(ranked[:2])
    ]
    assert response["usage"]["completion_tokens"] == sum(len(sample.token_ids) for sample in samples)
    with pytest.raises(RequestError, match="best_of must be an integer .at least 2"):
        job_of(engine, COMPLETIONS, prompt="a", n=2, best_of=1)


def test_allowed_tools_are_the_only_ones_called_and_all_are_shown(engine):
    def choice(mode, *allowed):
        listed = [{"type": "function", "function": {"name": name}} for name in allowed]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}

    body = {"messages": ASK, "tools": [tool(name) for name in "abc"], "max_tokens": 100}
    replies = answer(engine, CHAT, **body, n=8, tool_choice=choice("required", "a", "c"))["choices"]
    assert {call["function"]["name"] for reply in replies for call in reply["message"]["tool_calls"]} == set(
        "ac"
    )
    prompt = job_of(engine, CHAT, **body).specs[0].prompt_token_ids
    assert job_of(engine, CHAT, **body, tool_choice=choice("auto", "a")).specs[0].prompt_token_ids == prompt
    script = saying(engine, '<tool_call>\n{"name": "b", "arguments": {}}\n</tool_call><|im_end|>')
    for allowed, is_called in ((["b"], True), (["a"], False), ([], False)):
        (reply,) = answer(engine, CHAT, script, **body, tool_choice=choice("auto", *allowed))["choices"]
        assert ("tool_calls" in reply["message"]) == is_called
    with pytest.raises(RequestError, match="allowed_tools names 'd'"):
        job_of(engine, CHAT, **body, tool_choice=choice("auto", "d"))


def _opening(text):
    return "{{ messages[0].content }}<|im_start|>assistant\n" + text


_QWEN3 = _opening("{% if enable_thinking is false %}<think></think>{% endif %}")
_DEEPSEEK = _opening("{{ '<think>' if thinking else '</think>' }}")
_GPT_OSS = "Reasoning: {{ reasoning_effort }}" + FAMILIES["harmony"].template


@pytest.mark.parametrize(
    ("template", "effort", "shown"),
    [
        (_QWEN3, "none", "assistant\n<think></think>$"),
        (_QWEN3, "low", "assistant\n$"),
        (_DEEPSEEK, "none", "\n</think>$"),
        (_DEEPSEEK, "high", "\n<think>$"),
        (_GPT_OSS, "high", "^Reasoning: high"),
        (_opening("<think>"), "high", "\n<think>$"),
        (_opening(""), "none", "assistant$"),
    ],
)
def test_reasoning_effort_reaches_the_prompt(engine, template, effort, shown):
    (spec,) = job_of(engine, CHAT, messages=ASK, chat_template=template, reasoning_effort=effort).specs
    assert re.search(shown, engine.tokenizer.decode(spec.prompt_token_ids))


@pytest.mark.parametrize(
    ("template", "effort", "cause"),
    [
        (_opening("<think>"), "none", "cannot turn reasoning off"),
        (FAMILIES["hermes"].template, "none", "cannot turn reasoning off"),
        (_opening(""), "high", "shows no reasoning"),
        (_GPT_OSS, "none", "one of 'low', 'medium', 'high'"),
        (_QWEN3, "off", "one of 'none', "),
    ],
)
def test_an_effort_that_the_model_cannot_follow_is_refused(engine, template, effort, cause):
    with pytest.raises(RequestError, match=cause):
        job_of(engine, CHAT, messages=ASK, chat_template=template, reasoning_effort=effort)


def test_no_top_logprob_is_lost_to_a_token_that_is_spelt_alike(engine):
    (sample,) = engine.generate("a", replace(SEEDED, logprobs=20))[0].outputs
    columns = answer(engine, COMPLETIONS, prompt="a", logprobs=20)["choices"][0]["logprobs"]
    assert any(token.startswith("bytes:\\x") for top in columns["top_logprobs"] for token in top)
    for entry, top in zip(sample.logprobs, columns["top_logprobs"], strict=True):
        assert list(top.values()) == sorted((score.logprob for score in entry.values()), reverse=True)
    assert [top[token] for token, top in zip(columns["tokens"], columns["top_logprobs"], strict=True)] == (
        columns["token_logprobs"]
    )


def spelling_columns(spellings, prompt="", entries=()):
    """Return the columns of a prompt whose token i has `spellings[i]`, as another kind of tokenizer might."""
    tokenizer = SimpleNamespace(token_bytes=lambda id_: spellings[id_].encode(), special_token_ids={0})
    ids = list(range(len(spellings)))
    output = SimpleNamespace(prompt_token_ids=ids, prompt_logprobs=entries or [None] * len(ids))
    return prompt_columns(tokenizer, output, prompt)


def test_of_two_tokens_with_the_same_bytes_the_likelier_keeps_its_spelling():
    entry = {1: Logprob(-3.0, 2), 0: Logprob(-1.0, 1)}
    top = spelling_columns(["A", "A"], "AA", [None, entry])["top_logprobs"][1]
    assert top == {"A": -1.0, "token_id:1": -3.0}


@pytest.mark.parametrize(
    ("spellings", "prompt", "offsets"),
    [
        (["<s>", " a", " a", "</s>"], "a a", [0, 0, 1, 3]),
        (["<s>", "é", "t", "é", " t"], unicodedata.normalize("NFD", "été t"), [0, 0, 2, 3, 5]),
    ],
)
def test_offsets_in_a_prompt_that_the_tokenizer_changed(spellings, prompt, offsets):
    assert spelling_columns(spellings, prompt)["text_offset"] == offsets


@pytest.mark.parametrize("echo", [False, True])
def test_text_offsets_after_split_characters_special_tokens_and_a_stop(engine, echo):
    def ids_of(text):
        return encode(engine.tokenizer, text)

    snowman = ids_of("☃")
    script = [*snowman, *ids_of("<|im_start|>x"), snowman[0], *ids_of("y#$")]
    body = {"prompt": "☃z", "logprobs": 0, "echo": echo, "stop": "#$"}
    (choice,) = answer(engine, COMPLETIONS, saying(engine, script), **body)["choices"]
    offsets = [0, 0, 0, 1, 1, 2, 3, 4, 4]
    if echo:  # The BOS is no part of the text.
        offsets = [0, 0, 0, 0, 1, *(2 + offset for offset in offsets)]
    assert choice["text"] == "☃z" * echo + "☃x\ufffdy" and choice["logprobs"]["text_offset"] == offsets


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a", "type", "auto", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "role", "json", "1"]), inner)
    ),
    max_leaves=4,
)


def test_any_value_in_a_body_is_taken_or_refused_by_name(engine):
    fields = st.sampled_from([(url, key) for url in KEYS for key in KEYS[url]])

    @settings(max_examples=400)
    @given(fields, _VALUES)
    def check(field, value):
        url, key = field
        body = {KEYS[url][0]: ASK if url == CHAT else "a", key: value}
        try:
            assert job_of(engine, url, SamplingParams(), **body).specs
        except RequestError as error:
            assert str(error)

    check()
