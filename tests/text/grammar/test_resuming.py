"""A continued turn or a fork goes on from its place in the grammar, and tools beside a form can be called."""

from dataclasses import replace

import pytest

from tests.helpers import finals, run
from tests.text.chat.families import (
    ASK,
    FAMILIES,
    calling,
    calls_of,
    encode,
    reply,
    saying,
    speaker,
    tool,
    written,
)
from tests.text.grammar.walks import allowed
from tpullm import RequestError, SamplingParams, StructuredOutputsParams

CITY = {"city": {"enum": ["Paris", "Orléans"]}}
TOOLS = [tool("get", ["city"], **CITY), tool("now")]
FORM = StructuredOutputsParams(json=TOOLS[0]["function"]["parameters"] | {"additionalProperties": False})
ANSWER = '{"city": "Orléans"}'
CALL = '<tool_call>\n{"name": "get", "arguments": {"city": "Orléans"}}\n</tool_call>'
HARMONY = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>"
REPLIES = {
    "form": ("hermes", None, "auto", FORM, ANSWER),
    "form after reasoning": ("spelt", None, "auto", FORM, f"<think>hm</think>\n\n{ANSWER}"),
    "form in a channel": ("harmony", None, "auto", FORM, HARMONY + ANSWER),
    "forced call": ("thinking", TOOLS, "required", None, f"hm</think>\n{CALL}"),
    "free call": ("spelt", TOOLS, "auto", None, f"So {CALL}"),
    "call beside a form": ("hermes", TOOLS, "auto", FORM, CALL),
}


def next_tokens(grammar, ids=()):
    matcher = grammar.start()
    assert all(map(matcher.advance, ids))
    return allowed(matcher)


def grammar_of(engine, prompt, form):
    return engine.validator.spec(prompt, SamplingParams(structured_outputs=form)).rules.grammar


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("form", "forced call") else pytest.mark.slow)
        for name in REPLIES
    ],
)
def test_a_cut_turn_and_a_chain_of_forks_go_on_as_if_never_cut(name):
    family, tools, choice, form, text = REPLIES[name]
    engine = speaker(family)
    first = talk = engine.conversation(ASK, tools, tool_choice=choice)
    ids = encode(engine.tokenizer, text + FAMILIES[family].eos[0])
    whole, grammar = (
        reply(engine, first, saying(engine, ids, structured_outputs=form)),
        grammar_of(engine, first, form),
    )
    assert whole.finish_reason == "stop"

    for at, token_id in enumerate(ids):
        assert next_tokens(grammar_of(engine, talk, form)) == next_tokens(grammar, ids[:at])
        talk = talk.with_output(reply(engine, talk, saying(engine, [token_id], structured_outputs=form)))
    assert talk.messages[-1] == whole.message

    request = engine.add_request(first, saying(engine, ids, structured_outputs=form))
    for at in range(1, len(ids)):
        engine.step()
        parent, request = (
            request,
            engine.fork(request, sampling_params=saying(engine, ids[at:], structured_outputs=form)),
        )
        engine.abort_request(parent)
        assert next_tokens(engine.core.ledger.live[request].spec.rules.grammar) == next_tokens(
            grammar, ids[:at]
        )
    assert finals(run(engine))[request].outputs[0].message == whole.message


def continuing(engine, params, tools=None, choice="auto", field=True, **message):
    messages = [*ASK, {"role": "assistant", **message}]
    options = {"add_generation_prompt": False, "continue_final_message": field}
    return engine.chat(messages, params, tools=tools, tool_choice=choice, **options)[0].outputs[0]


@pytest.mark.parametrize("family", ["hermes", "thinking", "llama3", "mistral-args", "harmony", "gemma"])
def test_a_continued_message_is_finished_in_its_form(family):
    engine, params = speaker(family), SamplingParams(structured_outputs=FORM, seed=0, max_tokens=40)
    sampled = continuing(engine, params, content='{"city": "Or')
    assert (sampled.text, sampled.finish_reason, sampled.message["content"]) == ('léans"}', "stop", ANSWER)
    with pytest.raises(RequestError, match="does not fit.*Ro?"):
        continuing(engine, params, content='{"city": "Rome')


def test_a_continued_message_may_be_inside_its_reasoning_or_a_call():
    engine = speaker("hermes")
    params = saying(engine, f"m</think>{ANSWER}<|im_end|>", structured_outputs=FORM)
    message = continuing(engine, params, field="reasoning_content", content="", reasoning_content="h").message
    assert (message["reasoning_content"], message["content"]) == ("hm", ANSWER)
    begun, rest = CALL.split("rl")
    for choice in ("auto", "required"):
        valid, invalid = (
            continuing(engine, saying(engine, f"{middle}{rest}<|im_end|>"), TOOLS, choice, content=begun)
            for middle in ("rl", "sl")
        )
        assert calls_of(valid.message) == [("get", {"city": "Orléans"})] and invalid.finish_reason == "error"


def test_a_turn_that_was_begun_without_the_form_is_refused_but_a_fork_may_begin_one():
    engine = speaker("hermes")
    talk, params = engine.conversation(ASK), SamplingParams(structured_outputs=FORM, seed=0, max_tokens=40)
    with pytest.raises(RequestError, match="does not fit"):
        engine.generate(talk.with_output(reply(engine, talk, saying(engine, "Well"))), params)
    trunk = engine.add_request(talk, saying(engine, "Well, well"))
    engine.step()
    branch = engine.fork(
        trunk, sampling_params=saying(engine, ANSWER + "<|im_end|>", structured_outputs=FORM)
    )
    for _ in range(3):
        engine.step()
    twig = engine.fork(branch, sampling_params=replace(params, temperature=0))
    ended = finals(run(engine))
    assert ended[branch].outputs[0].text == ANSWER
    assert ended[twig].outputs[0].finish_reason == "stop" and "{" not in ended[twig].outputs[0].text


@pytest.mark.parametrize("family", ["hermes", "llama3", "llama4", "gemma", "harmony"])
def test_beside_tools_a_reply_is_calls_or_an_answer_in_the_form(family):
    engine, form = speaker(family), StructuredOutputsParams(json={"type": "object", "required": ["code"]})
    talk, answer = engine.conversation(ASK, TOOLS), '{"code": "[now()]"}'

    def sampled(message):
        return reply(
            engine, talk, saying(engine, written(engine, message, tools=TOOLS), structured_outputs=form)
        )

    assert calls_of(sampled(calling(("get", {"city": "Paris"}))).message) == [("get", {"city": "Paris"})]
    assert sampled({"role": "assistant", "content": answer}).message == {
        "role": "assistant",
        "content": answer,
    }
    for invalid in (calling(("get", {"city": "Rome"})), {"role": "assistant", "content": "Paris"}):
        assert sampled(invalid).finish_reason == "error"
