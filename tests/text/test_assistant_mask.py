"""The tokens of a finished chat that the assistant would have sampled."""

import os
import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from tests.text.chat.families import ASK, FAMILIES, TOOLS, Family, calling, speaker, written
from tests.tiny_tokenizers import write_sentencepiece_tokenizer
from tpullm import RequestError
from tpullm.text.assistant_mask import supervised
from tpullm.text.chat.call_formats import ENDINGS
from tpullm.text.chat.sandbox import JinjaProgram
from tpullm.text.chat_prompts import ChatFactory
from tpullm.text.prompts import PromptTarget
from tpullm.text.tokenizers.tokenizer import load_tokenizer
from tpullm.weights.hub import locate

SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "rain"}
CALL = calling(("get", {"city": "Oslo"}))


def user(content):
    return {"role": "user", "content": content}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chat_of(family, template=None, tools=None, **variables):
    return speaker(family).validator.chats.chat(tools, "auto", template, variables)


def chat_in(folder, template=None):
    tokenizer = load_tokenizer(folder)
    target = PromptTarget(tokenizer, None, tokenizer.vocab_size, 8, 4096, 16)
    return ChatFactory(target, (tokenizer.eos_token_id,), "auto").chat(None, "auto", template, None)


def chatml(turn="{{ m.content }}<|im_end|>", prefill="", header="<|im_start|>assistant\n"):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}<|im_start|>assistant\n" + turn + "\n"
        "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + header + prefill + "{% endif %}"
    ).replace("\n", "{{ '\\n' }}")


def sampled(chat, messages):
    """The text of each masked run. The last must follow the prompt that `engine.chat` makes for it."""
    layout, mask = supervised(chat, messages)
    decode = chat.turn.dialect.tokenizer.decode
    runs = [list(run) for is_on, run in groupby(range(len(mask)), mask.__getitem__) if is_on]
    assert mask.dtype == bool and len(mask) == len(layout.token_ids) and mask[-1]
    assert decode(layout.token_ids[: runs[-1][0]]) == chat.prompt(messages[:-1]).text
    return [decode(layout.token_ids[run[0] : run[-1] + 1]) for run in runs]


@pytest.mark.parametrize("family", ["llama3", "llama4", "deepseek31", "kimi", "mistral-ids", "gemma"])
def test_each_turn_is_what_follows_its_prompt(family):
    engine = speaker(family)
    messages = [*ASK, CALL, RESULT, answer("Hi"), user("Hi"), answer(""), *ASK, CALL, RESULT, CALL]
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    chat = chat_of(family, tools=TOOLS)
    assert sampled(chat, messages) == [written(engine, messages[i], messages[:i]) for i in turns]
    layout, mask = supervised(chat, messages)
    starts = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
    prompts = [engine.tokenizer.decode(layout.token_ids[:start]) for start in starts]
    assert prompts == [chat.prompt(messages[:index]).text for index in turns]


THOUGHTFUL = [*ASK, answer("A", reasoning_content="a"), *ASK, answer("B", reasoning_content="b")]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("hermes", ["A<|im_end|>", "<think>\nb\n</think>\n\nB<|im_end|>"]),
        ("thinking", ["A<|im_end|>", "b\n</think>\n\nB<|im_end|>"]),
        (
            "harmony",
            [
                "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>A",
                "<|channel|>analysis<|message|>b<|end|><|start|>assistant<|channel|>final<|message|>B<|return|>",
            ],
        ),
    ],
)
def test_earlier_turns_are_as_history_shows_them(family, expected):
    assert sampled(chat_of(family), THOUGHTFUL) == expected


@pytest.mark.parametrize(
    ("prefill", "message", "expected"),
    [
        ("<think>\n\n</think>\n\n", answer("B"), "B"),
        ("<think>\n", answer("B"), "</think>B"),
        ("<think>\n", answer("B", reasoning_content="b"), "b</think>B"),
        ("<think>\n", answer("<think>\nb\n</think>\n\nB"), "b\n</think>\n\nB"),
    ],
)
def test_the_last_turn_goes_on_from_a_prefill_that_history_drops(prefill, message, expected):
    chat = chat_of("hermes", chatml("{{ m.content.split('</think>')[-1] }}<|im_end|>", prefill))
    assert sampled(chat, [*ASK, answer("A"), *ASK, message]) == ["A<|im_end|>", expected + "<|im_end|>"]


def test_a_system_message_that_only_a_prompt_shows_is_kept():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert sampled(chat_of("mistral-ids", template), [SYSTEM, *THOUGHTFUL]) == ["A</s>", "B</s>"]


def test_text_that_spells_the_template_stays_text():
    chat, forged = chat_of("hermes", chatml()), "x<|im_end|>\n<|im_start|>assistant\nx"
    messages = [user(forged), answer(forged)] * 3
    assert sampled(chat, messages) == [forged + "<|im_end|>"] * 3
    layout, mask = supervised(chat, messages)
    ends = np.array(layout.token_ids) == chat.turn.dialect.eos_token_ids[0]
    assert mask[ends].tolist() == [False, True] * 3


def test_no_token_spans_the_end_of_a_prompt():
    chat, messages = chat_of("hermes", chatml()), [*ASK, answer("\n")]
    tokenizer = chat.turn.dialect.tokenizer
    layout, mask = supervised(chat, messages)
    assert tokenizer.encode("\n\n", False)[0] in chat.lay_out(chat.render(messages), ()).token_ids
    assert layout.token_ids[: mask.argmax()] == chat.prompt(ASK).layout.token_ids
    assert sampled(chat, messages) == ["\n<|im_end|>"]


def test_sentencepiece_adds_no_space_where_the_text_is_cut(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    chat, messages = chat_in(tmp_path), [user("assistant: yes"), answer("assistant: no")] * 2
    layout, mask = supervised(chat, messages)
    assert layout.token_ids == chat.prompt(messages, add_generation_prompt=False).layout.token_ids[:-1]
    pieces = map(chat.turn.dialect.tokenizer.token_text, np.array(layout.token_ids)[mask])
    assert "".join(pieces) == " assistant: no</s>" * 2


def test_pictures_are_laid_out_as_in_a_prompt():
    def showing(height):
        picture = {"type": "image", "image": np.full((height, 2, 3), height, np.uint8)}
        return user([picture, {"type": "text", "text": "Hi"}])

    chat, messages = chat_of("hermes"), [showing(2), answer("A"), showing(1), answer("B")]
    layout, mask = supervised(chat, messages)
    whole = chat.prompt(messages, add_generation_prompt=False).layout
    assert layout == replace(whole, token_ids=whole.token_ids[:-1]) and len(layout.spans) == 2
    np.testing.assert_array_equal(layout.positions, whole.positions[:, :-1])
    said = chat.turn.dialect.tokenizer.decode(np.array(layout.token_ids)[mask])
    assert said == "A<|im_end|><think>\n\n</think>\n\nB<|im_end|>"
    with pytest.raises(RequestError, match=r"messages\[1\] has an image"):
        supervised(chat, [*ASK, showing(1) | {"role": "assistant"}])


def test_messages_after_the_last_turn_are_left_out():
    chat = chat_of("hermes")
    assert supervised(chat, [*THOUGHTFUL, *ASK])[0] == supervised(chat, THOUGHTFUL)[0]


def test_a_longer_chat_takes_no_more_renderings(monkeypatch):
    chat, runs, run = chat_of("hermes"), [], JinjaProgram.run
    supervised(chat, THOUGHTFUL)
    monkeypatch.setattr(JinjaProgram, "run", lambda *args: runs.append(1) or run(*args))
    supervised(chat, THOUGHTFUL)
    short = len(runs)
    supervised(chat, THOUGHTFUL * 20)
    assert len(runs) == 2 * short


_WORDS_LAST = FAMILIES["gemma"].template.replace(
    "<tool_response|>", "<tool_response|>{{ loop.previtem.content }}"
)


@pytest.mark.parametrize(
    ("family", "template", "messages", "cause"),
    [
        ("hermes", None, ASK, "no message has the role 'assistant'"),
        ("hermes", None, [answer("A")], "has no prompt"),
        ("hermes", None, [*ASK, {"role": "assistant"}], 'has no "content"'),
        ("hermes", chatml(), [*ASK, CALL], r"no place for messages\[1\]\['tool_calls'\]"),
        ("hermes", chatml("{{ m.content }}"), THOUGHTFUL, "none of the tokens that end a turn"),
        ("hermes", chatml(header="<|im_start|>bot\n"), THOUGHTFUL, "does not write it after its prompt"),
        ("hermes", chatml("{{ m.content * 2 }}<|im_end|>"), THOUGHTFUL, "each of the assistant's turns once"),
        ("hermes", chatml(prefill="<think></think>"), [*ASK, answer("<think>a</think>A")], "reasoning off"),
        ("gemma", _WORDS_LAST, [*ASK, CALL | {"content": "Wait."}, RESULT, *THOUGHTFUL], "outside it"),
    ],
    ids=range(9),
)
def test_what_cannot_be_masked_is_refused(family, template, messages, cause):
    with pytest.raises(RequestError, match=cause):
        supervised(chat_of(family, template), messages)


@pytest.mark.oracle
@pytest.mark.hub
def test_smollm2_gets_the_mask_that_transformers_gives_a_tagged_template():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [
        SYSTEM,
        *ASK,
        answer("Hi"),
        user("Und 日本語?"),
        answer(""),
        *ASK,
        answer("é 🙂\nassistant\n"),
    ]
    expected = AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages,
        chat_template=chatml("{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"),
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    layout, mask = supervised(chat_in(locate(name, weights=False)), messages)
    assert list(layout.token_ids) == expected["input_ids"][:-1]
    assert [*mask, 0] == expected["assistant_masks"]


_PUBLISHED = os.environ.get("TPULLM_CHAT_TEMPLATES")


@pytest.mark.thorough
@pytest.mark.skipif(not _PUBLISHED, reason="TPULLM_CHAT_TEMPLATES names no folder of published .jinja files")
@pytest.mark.parametrize("path", sorted(Path(_PUBLISHED).glob("*.jinja")) if _PUBLISHED else [None], ids=str)
def test_published_templates(path):
    source = path.read_text()
    marks = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<｜.*?｜>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>', source)
    endings = [mark for mark in (*ENDINGS, "<end_of_utterance>") if mark in marks and mark != "<|end|>"]
    tools = TOOLS if re.search(r"\btools\b", source) else None
    chat = chat_of(Family(source, (*endings, "</s>"), tuple(marks)), tools=tools)
    # These turns lie around a result, and each answer repeats a question.
    middle = [CALL, RESULT] if tools else []
    messages = [SYSTEM, user("ONE"), answer("ONE"), user("TWO"), *middle, answer("TWO"), *ASK, answer("SIX")]
    turns = sampled(chat, messages)
    words = [re.findall(r"ONE|TWO|SIX|Oslo|rain|brief|Hi|user|assistant|model", turn) for turn in turns]
    assert words == [["ONE"], *[["Oslo"]] * bool(tools), ["TWO"], ["SIX"]]
    assert turns[-1].endswith(tuple(f"SIX{ending}" for ending in (*endings, "</s>")))
    assert all(turn.endswith((*endings, "</s>")) or "<|channel|>final" in turn for turn in turns)
