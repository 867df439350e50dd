"""Conversations that are kept in tokens."""

import math

import numpy as np
import pytest

from tests.chat.families import (
    ASK,
    FAMILIES,
    TOOLS,
    calling,
    calls_of,
    encode,
    families,
    reply,
    saying,
    speaker,
    written,
)
from tests.helpers import greedy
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


def test_another_ending_takes_the_templates_place():
    engine = speaker("llama3")
    called = spoken(
        engine,
        engine.conversation(ASK, TOOLS),
        '<|python_tag|>{"name": "get_time", "parameters": {}}<|eom_id|>',
    )
    assert tail(engine, called.with_messages([RESULT]), called).startswith("<|start_header_id|>ipython")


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
