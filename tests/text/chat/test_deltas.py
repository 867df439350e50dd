"""A reply's pieces, against the message that is read from the whole of it."""

import random
import re

import pytest

from tests.text.chat.families import (
    ASK,
    FAMILIES,
    TOOLS,
    calling,
    counts,
    encode,
    families,
    saying,
    speaker,
    written,
)
from tpullm import SamplingParams
from tpullm.outputs import CompletionOutput, Finish
from tpullm.sched.rules import Progress
from tpullm.text import deltas
from tpullm.text.deltas import MessageDeltas

KEYS = ("reasoning_content", "content")


def reader(engine, tools=TOOLS):
    prompt = engine.validator.chats.chat(tools, "auto", None, None).prompt(ASK)
    return engine.validator.spec(prompt, None).rules.reply


def pieces(reply, ids, finish, stops=()):
    """Returns what each token gives, and the final message."""
    stream, given = MessageDeltas(reply, stops), []
    for length in range(1, len(ids) + 1):
        ending = finish if length == len(ids) else None
        sample = CompletionOutput(0, ((), 0), (ids, length), None, ending, _reader=reply)
        given.append(stream.take(sample))
    return given, sample.message


def joined(given):
    return {key: "".join(delta.get(key, "") for delta in given) for key in KEYS}


@families("hermes", "harmony")
def test_text_comes_as_it_is_sampled_and_a_call_never_shows_in_it(family):
    engine = speaker(family)
    text = "The sky over Paris is grey, and the sky over Rome is blue."
    for message in ({"role": "assistant", "content": text}, calling(("get", {"city": "Rome"}))):
        ids = encode(engine.tokenizer, written(engine, message))
        (sample,) = engine.chat(ASK, saying(engine, ids), tools=TOOLS)[0].outputs
        given, whole = pieces(reader(engine), sample.token_ids, sample.finish)
        assert joined(given)["content"] == whole["content"]
        assert whole["content"].strip() == message["content"]
        assert "content" not in given[-1] or len(given[-1]["content"]) < 5


@families("hermes", "harmony")
@counts(20, 150)
def test_the_pieces_of_any_reply_join_to_its_message(family, count):
    engine, rng = speaker(family), random.Random(0)
    said = calling(("get", {"city": "Rome"}), content="Well.", reasoning_content="Hm.")
    whole_reply = written(engine, said | {"content": ""})
    marks = [*FAMILIES[family].special, *FAMILIES[family].ordinary, "<think>", "</think>", whole_reply]
    words = [
        *marks,
        *re.findall(r"<[^<>]*>|\w+|\W", whole_reply),
        " ",
        "\n",
        "é☃",
        "Hello there.",
        "EN",
        "END",
    ]
    readers = [reader(engine), reader(engine, tools=None)]
    for _ in range(count):
        reply, ids = rng.choice(readers), []
        for word in rng.choices(words, k=rng.randint(1, 12)):
            spelt = list(word) if rng.random() < 0.2 else [word[: rng.choice([None, None, len(word) // 2])]]
            ids += [id_ for part in spelt for id_ in encode(engine.tokenizer, part)]
        stops = rng.choice([[], ["END"]])
        progress = Progress(
            engine.validator.spec([5], SamplingParams(stop=stops, max_tokens=len(ids) + 1)).rules
        )
        for length, id_ in enumerate([*ids, rng.choice([5, engine.tokenizer.eos_token_id])], 1):
            if finish := progress.follow(id_):
                ids = [*ids[: length - 1], id_]
                break
        given, whole = pieces(reply, ids, finish, stops)
        for key, text in joined(given).items():
            assert text.lstrip() == whole.get(key, "").lstrip(), engine.tokenizer.decode(ids)


def test_reasoning_comes_before_it_is_closed():
    engine = speaker("hermes")
    ids = encode(engine.tokenizer, "<think>\nFirst this.\n</think>\n\nThen that.")
    given, _ = pieces(reader(engine), ids, Finish("length"))
    before_close = given[: len(encode(engine.tokenizer, "<think>\nFirst this."))]
    assert joined(before_close) == {"reasoning_content": "First this.", "content": ""}
    assert joined(given) == {"reasoning_content": "First this.", "content": "Then that."}


@pytest.mark.slow
def test_a_long_reply_is_read_a_bounded_number_of_times(monkeypatch):
    engine, lengths = speaker("hermes"), []
    monkeypatch.setattr(deltas, "_LEAST_GROWTH", 1 / 16)
    parse = deltas.parse_message

    def counting(format, text, **options):
        lengths.append(len(text))
        return parse(format, text, **options)

    monkeypatch.setattr(deltas, "parse_message", counting)
    given, whole = pieces(reader(engine), encode(engine.tokenizer, "word " * 1000), Finish("length"))
    assert joined(given)["content"] == whole["content"]
    assert sum(lengths) < 20 * len(whole["content"])
