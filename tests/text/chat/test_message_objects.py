"""Messages as the `openai` package's objects, and messages as a prompt for `stream`."""

import pickle

import pytest
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage

from tests.helpers import greedy
from tests.text.chat.families import ASK, TOOLS, saying, speaker
from tpullm import RequestError
from tpullm.training import Example

CALL = {"id": "a1", "type": "function", "function": {"name": "get", "arguments": '{"city": "Oslo"}'}}
CALLING = {"role": "assistant", "content": None, "reasoning_content": "Hmm.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "a1", "content": "Rain"}
ANSWER = {"role": "assistant", "content": "It rains."}
PARSED_CALL = CALL | {"function": CALL["function"] | {"parsed_arguments": {"city": "Oslo"}}}
FORMS = {
    "object": ChatCompletionMessage(**CALLING, annotations=[]),
    "parsed": ParsedChatCompletionMessage[dict](**CALLING | {"tool_calls": [PARSED_CALL]}, parsed={"a": 1}),
    "calls alone": CALLING | {"tool_calls": ChatCompletionMessage(**CALLING).tool_calls},
}


@pytest.mark.parametrize("form", FORMS)
def test_whatever_takes_messages_takes_the_objects(form):
    engine = speaker("hermes")
    whole_calls = (
        "{% for m in messages %}{{ m.content }}{{ m.parsed }}{{ m.get('tool_calls') | tojson }}{% endfor %}"
    )
    start = engine.conversation(ASK, TOOLS)
    sampled = start.with_output(engine.generate(start, saying(engine, "Hi<|im_end|>"))[0].outputs[0])

    def results(calling, answer):
        messages = [*ASK, calling, RESULT, answer, *ASK]
        talk = pickle.loads(pickle.dumps(engine.conversation(messages, TOOLS)))
        example = Example.from_messages(engine, messages, TOOLS)
        return [
            engine.chat(messages, greedy(0), tools=TOOLS)[0].prompt_token_ids,
            "".join(engine.stream(messages, greedy(), tools=TOOLS)),
            (talk.token_ids, talk.messages),
            sampled.with_messages(messages).token_ids,
            (example.token_ids.tolist(), example.weights.tolist()),
            engine.tokenizer.apply_chat_template(messages, tokenize=False, chat_template=whole_calls),
        ]

    assert results(FORMS[form], ChatCompletionMessage(**ANSWER)) == results(CALLING, ANSWER)


def test_stream_takes_messages_as_chat_does():
    engine, params = speaker("hermes"), greedy(12, ignore_eos=True)
    template = "{{ mood }}{{ messages[0].content }}"
    cases = [
        (ASK, {}),
        (ASK, {"add_generation_prompt": False}),
        (ASK, {"tools": TOOLS, "tool_choice": "required"}),
        (ASK, {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}}),
        ([*ASK, ANSWER], {"continue_final_message": True, "add_generation_prompt": False}),
    ]
    texts = ["".join(engine.stream(messages, params, **options)) for messages, options in cases]
    assert texts == [
        engine.chat(messages, params, **options)[0].outputs[0].text for messages, options in cases
    ]
    assert len(set(texts)) == len(cases)
    with pytest.raises(RequestError, match="chat_template_kwargs only if its prompt is a list of messages"):
        engine.stream("Hi", params, chat_template_kwargs={})
