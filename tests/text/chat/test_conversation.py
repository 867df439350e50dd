"""Conversations that are kept in tokens."""

import copy
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import greedy
from tests.text.chat.families import (
    ASK,
    FAMILIES,
    TOOLS,
    Family,
    calling,
    calls_of,
    encode,
    families,
    reply,
    saying,
    speaker,
    written,
)
from tests.tiny_tokenizers import write_sentencepiece_tokenizer
from tpullm import RequestError, SamplingParams
from tpullm.bench import Simulator

OSLO = "get", {"city": "Oslo"}
RESULT, AGAIN = {"role": "tool", "content": "rain"}, {"role": "user", "content": "And now?"}


def spoken(engine, talk, text, **fields):
    return talk.with_output(reply(engine, talk, saying(engine, text, logprobs=0, **fields)))


@families("hermes", "mistral-list", "harmony", "gemma")
def test_sampled_ids_stay_and_the_glue_is_the_templates(family):
    engine = speaker(family, block_size=4)
    talk = first = engine.conversation(ASK, TOOLS)
    assert talk.token_ids == engine.tokenizer.apply_chat_template(
        ASK, tools=TOOLS, add_generation_prompt=True
    )
    mask, logprobs = talk.loss_mask, talk.logprobs
    for message, new in ((calling(OSLO), RESULT), ({"role": "assistant", "content": "Wet."}, AGAIN)) * 2:
        text = written(engine, message | {"reasoning_content": "Hm."})
        (output,) = engine.generate(talk, saying(engine, text, logprobs=0))
        (sampled,) = output.outputs
        assert output.num_cached_tokens > max([0, *np.flatnonzero(mask)]) - 4
        before, talk = talk.token_ids + sampled.token_ids, talk.with_output(sampled).with_messages([new])
        assert talk.token_ids[: len(before)] == before and talk.messages[-2:] == [sampled.message, new]
        added = len(talk.token_ids) - len(before)
        mask += [1] * len(sampled.token_ids) + [0] * added
        logprobs += [
            entry[id_].logprob for id_, entry in zip(sampled.token_ids, sampled.logprobs, strict=True)
        ] + [0] * added
        assert (talk.loss_mask, talk.logprobs) == (mask, logprobs)

        named = new | ({"tool_call_id": sampled.message["tool_calls"][0]["id"]} if new is RESULT else {})
        again = engine.tokenizer.apply_chat_template(
            [*ASK, sampled.message, named], tools=TOOLS, add_generation_prompt=True
        )
        assert again[-added:] == talk.token_ids[-added:]
        assert engine.tokenizer.decode(again[-added - 1 : -added]) in (*FAMILIES[family].eos, "<|end|>")
    assert first.messages == ASK and not any(first.loss_mask)


def tail(engine, talk, before):
    return engine.tokenizer.decode(talk.token_ids[len(before.token_ids) :])


def test_ids_that_the_tokenizer_would_not_choose_are_kept():
    engine = speaker("hermes")
    letters = [
        id_ for letter in ("H", "e", "l", "l", "o", "<|im_end|>") for id_ in encode(engine.tokenizer, letter)
    ]
    talk = spoken(engine, engine.conversation(ASK), letters).with_messages([AGAIN])
    assert np.array(talk.token_ids)[np.array(talk.loss_mask, bool)].tolist() == letters


def test_results_added_one_by_one_are_as_if_added_together():
    for family in ("hermes", "mistral-ids"):
        engine = speaker(family)
        called = spoken(engine, engine.conversation(ASK, TOOLS), written(engine, calling(OSLO, OSLO)))
        apart = called.with_messages([RESULT]).with_messages([RESULT])
        assert apart.token_ids == called.with_messages([RESULT] * 2).token_ids
    assert tail(engine, apart, called).count("call0000") == 2 and "call00001 rain" in tail(
        engine, apart, called
    )
    assert (
        engine.conversation(ASK).with_messages([AGAIN]).token_ids
        == engine.conversation([*ASK, AGAIN]).token_ids
    )


def test_a_turn_that_was_cut_off_is_closed_or_goes_on():
    engine = speaker("hermes")
    text = written(engine, calling(OSLO))
    cut = spoken(engine, engine.conversation(ASK, TOOLS), text[: text.index("lo")])
    assert tail(engine, cut.with_messages([AGAIN]), cut).startswith("<|im_end|>\n<|im_start|>user\nAnd")
    whole = spoken(engine, cut, text[text.index("lo") :])
    assert len(whole.messages) == 2 and calls_of(whole.messages[1]) == [OSLO]
    assert sum(whole.loss_mask) == len(encode(engine.tokenizer, text))


def test_a_sample_of_its_bare_ids_is_read_with_its_tools():
    engine = speaker("xml")
    talk, asked = engine.conversation(ASK, TOOLS), ("get", {"city": "7", "days": 7})
    sampled = reply(engine, talk.token_ids, saying(engine, written(engine, calling(asked))))
    assert calls_of(talk.with_output(sampled).messages[-1]) == [asked]


@pytest.mark.parametrize("content", ['{"a": ', [{"type": "text", "text": text} for text in ('{"a"', ": ")]])
def test_a_continued_message_is_known_as_the_prompt_ends_with_it(content):
    template = "{% for m in messages %}<think></think>{{ m.content | trim }}{% endfor %}"
    chat = speaker("hermes").conversation(ASK, chat_template=template)._chat
    messages = [*ASK, {"role": "assistant", "content": content}]
    prompt = chat.prompt(messages, add_generation_prompt=False, continue_final_message=True)
    assert prompt.turn.continued == prompt.text.rpartition("</think>")[2] != ""


def test_another_ending_takes_the_templates_place():
    engine = speaker("llama3")
    called = spoken(
        engine,
        engine.conversation(ASK, TOOLS),
        '<|python_tag|>{"name": "get_time", "parameters": {}}<|eom_id|>',
    )
    assert tail(engine, called.with_messages([RESULT]), called).startswith("<|start_header_id|>ipython")


# OLMo 3's template closes the last turn with the EOS token, and the others with <|im_end|>.
TWO_ENDINGS = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
    "{{ eos_token if loop.last and m.role == 'assistant' else '<|im_end|> ' }}{% endfor %}"
    "{{ '<|im_start|>assistant ' if add_generation_prompt }}"
)


@pytest.mark.parametrize("ending", ["<|endoftext|>", "<|im_end|>"])
def test_a_turn_ends_once(ending):
    engine = speaker(Family(TWO_ENDINGS, ("<|endoftext|>", "<|im_end|>"), ("<|im_start|>",)))
    said = spoken(engine, engine.conversation(ASK), "Blue." + ending)
    assert tail(engine, said.with_messages([AGAIN]), said).startswith(" <|im_start|>user")
    spelt = spoken(
        engine, engine.conversation(ASK), [encode(engine.tokenizer, letter)[0] for letter in ending]
    )
    assert tail(engine, spelt.with_messages([AGAIN]), spelt).startswith("<|im_end|> <|im_start|>user")


def test_an_ending_that_opens_what_follows_is_written_unless_it_was_sampled():
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    engine = speaker(Family(template, ("<|endoftext|>", "<|user|>"), ("<|assistant|>",)))
    for ending, added in (("<|endoftext|>", "<|user|>And now?"), ("<|user|>", "And now?")):
        said = spoken(engine, engine.conversation(ASK), "Blue." + ending)
        assert tail(engine, said.with_messages([AGAIN]), said) == added
    engine = speaker("gemma")
    text = written(engine, calling(OSLO)).replace("<|tool_response>", "<turn|>")
    called = spoken(engine, engine.conversation(ASK, TOOLS), text)
    assert tail(engine, called.with_messages([RESULT]), called).startswith("<|tool_response>rain")


def test_its_messages_go_back_into_chat_though_a_result_has_no_id():
    engine = speaker("mistral-ids")
    called = spoken(engine, engine.conversation(ASK, TOOLS), written(engine, calling(OSLO, OSLO)))
    talk = called.with_messages([RESULT] * 2)
    assert engine.chat(talk.messages, greedy(1), tools=TOOLS)[0].prompt_token_ids == talk.token_ids


def test_only_a_new_message_must_follow_the_sampled_turn():
    system = {"role": "system", "content": "Be brief."}
    others = "{% for m in messages if m.role != 'system' %}{{ m.content }}</s>{% endfor %}"
    engine = speaker(Family("{{ messages[0].content if messages | length == 2 }}" + others, ("</s>",)))
    said = spoken(engine, engine.conversation([system, *ASK]), "Blue.</s>")
    assert tail(engine, said.with_messages([AGAIN]), said) == "And now?</s>"
    # DeepSeek's template gathers the system messages at the top, which is in tokens already.
    gathers = "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}" + others
    said = spoken(engine, engine.conversation(ASK, chat_template=gathers), "Blue.</s>")
    with pytest.raises(RequestError, match=r"no place for messages\[1\].*'system' after the sampled turn"):
        said.with_messages([AGAIN, system])


ELSEWHERE = """
import pickle, sys
import pytest
from tests.text.chat.test_conversation import go_on, speaker, RequestError, RESULT

talk = pickle.load(sys.stdin.buffer)
assert talk.messages[-1]["tool_calls"] and sum(talk.loss_mask)
other = speaker("llama3")
with pytest.raises(RequestError, match="no engine in this process has that tokenizer"):
    talk.with_messages([RESULT])
pickle.dump(go_on(speaker("hermes"), talk), sys.stdout.buffer)
"""


def go_on(engine, talk):
    picture = {"type": "image", "image": np.ones((2, 2, 3), np.uint8)}
    talk = talk.with_messages([RESULT, {"role": "user", "content": [picture]}])
    return talk.with_output(reply(engine, talk, SamplingParams(temperature=0, max_tokens=12, logprobs=0)))


def test_it_goes_to_another_process_and_back():
    engine = speaker("hermes")
    talk = spoken(engine, engine.conversation(ASK, TOOLS), written(engine, calling(OSLO)))
    talk = talk.with_tool_choice(TOOLS[1])
    data = pickle.dumps(talk)
    assert b" world" not in data and "Ġworld".encode() not in data  # A piece of the vocabulary.
    child = subprocess.check_output(
        [sys.executable, "-c", ELSEWHERE], input=data, cwd=Path(__file__).parents[3]
    )
    expected = go_on(engine, talk)
    assert engine.tokenizer.decode(expected.token_ids[-12:]).count("<t")
    for other in (pickle.loads(child), go_on(engine, pickle.loads(data)), go_on(engine, copy.deepcopy(talk))):
        for name in ("token_ids", "loss_mask", "logprobs"):
            assert getattr(other, name) == getattr(expected, name)
        assert other.messages[-1] == expected.messages[-1]
        assert other.with_messages([AGAIN]).token_ids == expected.with_messages([AGAIN]).token_ids


def test_an_engine_with_another_tokenizer_refuses_it():
    talk, other = speaker("hermes").conversation(ASK), speaker("spelt")
    for given in (talk, pickle.loads(pickle.dumps(talk))):
        with pytest.raises(RequestError, match="another tokenizer"):
            other.generate(given, greedy())


def test_pickled_outputs_are_whole_and_still_belong_to_their_prompt():
    engine = speaker("hermes")
    talk = engine.conversation(ASK, TOOLS)
    (output,) = engine.generate(talk, saying(engine, written(engine, calling(OSLO)), logprobs=1))
    copied = pickle.loads(pickle.dumps(output))
    assert copied.to_dict() == output.to_dict()
    assert talk.with_output(copied.outputs[0]).messages[-1] == output.outputs[0].message
    with pytest.raises(RequestError, match="other tokens"):
        engine.conversation([AGAIN]).with_output(copied.outputs[0])


def test_pictures_in_any_turn():
    def showing(shade):
        picture = {"type": "image", "image": np.full((2, 2, 3), shade, np.uint8)}
        return {"role": "user", "content": [picture, {"type": "text", "text": "This?"}]}

    engine, answers = speaker("hermes"), []
    for shade in (1, 2):
        talk = spoken(engine, engine.conversation([showing(0)]), "A cat.<|im_end|>").with_messages(
            [showing(shade)]
        )
        (again,) = speaker("hermes").chat(talk.messages, greedy(8))
        assert talk.token_ids == again.prompt_token_ids
        answers.append(reply(engine, talk, greedy(8)).token_ids)
        assert answers[-1] == again.outputs[0].token_ids
    assert answers[0] != answers[1]
    # A placeholder that was sampled is an ordinary token.
    assert spoken(engine, talk, "<image><|im_end|>").with_messages([showing(3)]).messages[-2]["content"] == ""


def test_sentencepiece_adds_no_space_to_the_glue(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    engine = Simulator(lambda plan: 1.0, tokenizer=tmp_path)
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}"
    talk = engine.conversation(ASK, chat_template=template)
    said = talk.with_output(reply(engine, talk, greedy(3)))
    added = said.with_messages([AGAIN]).token_ids[len(said.token_ids) :]
    assert b"".join(map(engine.tokenizer.token_bytes, added)) == b"|And now?|"


def test_it_never_changes_and_refuses_what_would_make_it_wrong():
    engine, messages = speaker("hermes"), [dict(ASK[0])]
    talk = engine.conversation(messages)
    messages[0]["content"] = talk.messages[0]["content"] = "changed"
    talk.token_ids.clear()
    assert talk.messages == ASK and talk.token_ids
    (output,) = engine.generate(talk, SamplingParams(n=2, max_tokens=3, seed=0, ignore_eos=True))
    assert all(map(math.isnan, talk.with_output(output.outputs[1]).logprobs[-3:]))
    engine.add_request(talk, greedy())
    for wrong, message in (
        (output, "outputs"),
        (engine.step().outputs[0].outputs[0], "unfinished"),
        (reply(engine, "Other", greedy()), "other tokens"),
    ):
        with pytest.raises(RequestError, match=message):
            talk.with_output(wrong)
    for wrong in ([], AGAIN, [{"role": "user"}]):
        with pytest.raises(RequestError, match="messages"):
            talk.with_messages(wrong)
    with pytest.raises(RequestError, match="with_tool_choice"):
        engine.beam_search(engine.conversation(ASK, TOOLS))


def test_apply_chat_template_honours_or_refuses_each_option():
    render = speaker("hermes").tokenizer.apply_chat_template
    ids = render(ASK)
    assert render(ASK, return_dict=True) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
    assert render(ASK, return_tensors="np").tolist() == [ids]
    assert render(ASK, return_dict=True, return_tensors="np")["attention_mask"].shape == (1, len(ids))
    for name, value in {
        "return_tensors": "pt",
        "return_assistant_tokens_mask": True,
        "truncation": True,
    }.items():
        with pytest.raises(RequestError, match=name):
            render(ASK, **{name: value})
