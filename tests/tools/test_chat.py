"""`tpullm chat`, with a simulated model that says what each test tells it to."""

import io

import numpy as np
import pytest

from tests.helpers import greedy
from tests.text.chat.families import encode, speaker
from tpullm import Engine, RequestError, SamplingParams
from tpullm.tools import chat
from tpullm.tools.chat import TerminalChat
from tpullm.tools.cli import main


def scripted(script, family="hermes", system=None, max_tokens=None, **options):
    engine = speaker(family, **options)
    ids = encode(engine.tokenizer, script) + list(engine.core.model.vocabulary.eos_token_ids[:1])

    def insist(output_ids, logits):
        return np.where(np.arange(len(logits)) == ids[len(output_ids)], 0, -np.inf)

    return engine, TerminalChat(
        engine, SamplingParams(max_tokens=max_tokens, logits_processors=[insist]), system
    )


def contents(talk):
    return [message["content"] for message in talk.messages]


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("hermes", "<think>\nHmm.\n</think>\n\nRed."),
        ("spelt", "<think>\nHmm.\n</think>\n\nRed."),
        ("thinking", "Hmm.\n</think>\n\nRed."),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>Red.",
        ),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(family, script, capsys):
    _, talk = scripted(script, family)
    talk.enter("Hi")
    assert capsys.readouterr() == ("Red.\n", "Hmm.\n\n")
    assert talk.messages[-1]["content"] == "Red." and talk.messages[-1]["reasoning_content"].strip() == "Hmm."


def test_a_long_reply_is_shown_as_it_grows(monkeypatch, capsys):
    engine, talk = scripted(f"<think>{'1' * 40}</think>{'2' * 40}", "spelt")
    step, seen = engine.step, []
    monkeypatch.setattr(engine, "step", lambda: (seen.append(capsys.readouterr()), step())[1])
    talk.enter("Hi")
    answer, reasoning = map("".join, zip(*seen, strict=True))
    assert reasoning == "1" * 40 + "\n\n" and set(answer) == {"2"}
    assert answer + capsys.readouterr().out == "2" * 40 + "\n"


def test_a_reply_cannot_drive_the_terminal(capsys):
    said = "a\x1b[2J\x9b\r\x07\u202e\n\tb"
    _, talk = scripted(f"<think>{said}</think>{said}")
    talk.enter("Hi")
    spelt = r"a\x1b[2J\x9b\r\x07\u202e" + "\n\tb\n"
    assert capsys.readouterr() == (spelt, spelt + "\n")
    assert contents(talk) == ["Hi", said]


def test_ctrl_c_stops_a_reply_and_keeps_what_was_shown(monkeypatch, capsys):
    engine, talk = scripted("1234567")
    lines, step = iter(["Hi", KeyboardInterrupt(), "Again", EOFError()]), engine.step

    def typed(prompt):
        if isinstance(line := next(lines), BaseException):
            raise line
        return line

    def interrupted():
        if engine.state().num_steps == 3:
            monkeypatch.setattr(engine, "step", step)
            raise KeyboardInterrupt
        return step()

    monkeypatch.setattr("builtins.input", typed)
    monkeypatch.setattr(engine, "step", interrupted)
    chat._converse(talk)
    assert capsys.readouterr().out == "123\n1234567\n"
    assert contents(talk) == ["Hi", "123", "Again", "1234567"] and not engine.has_unfinished_requests()


def test_a_full_context_loses_nothing(capsys):
    _, talk = scripted("1234567", system="S", max_model_len=100)
    talk.enter("Hi")
    with pytest.raises(RequestError, match=r"not sent.*max_model_len=100.*/clear"):
        talk.enter("9" * 100)
    assert contents(talk) == ["S", "Hi", "1234567"]
    room = 100 - len(talk._prompt({"role": "user", "content": ""}).token_ids)
    talk.enter("9" * (room - 2))
    assert contents(talk)[-1] == "12" and "context is full (max_model_len=100)" in capsys.readouterr().err
    talk.enter("/clear")
    assert contents(talk) == ["S"]


def test_a_reply_that_is_cut_in_its_reasoning_leaves_no_turn(capsys):
    _, talk = scripted("<think>123456789", max_tokens=9)
    talk.enter("Hi")
    assert talk.messages == [] and "--max-tokens 9" in capsys.readouterr().err


def test_piped_lines_are_the_turns_of_one_chat(tiny_llama, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\r\n\nMore\n"))
    flags = ["--max-tokens", "3", "--temperature", "0", "--max-num-batched-tokens", "8"]
    assert main(["chat", "--model", str(tiny_llama), "--system", "Be brief.", *flags]) == 0
    engine = Engine(tiny_llama, max_num_seqs=1, max_num_batched_tokens=8)
    messages, wanted = [{"role": "system", "content": "Be brief."}], ""
    for text in ("Hi", "More"):
        messages.append({"role": "user", "content": text})
        messages.append(engine.chat(messages, greedy(3))[0].outputs[0].message)
        wanted += chat.without_controls(messages[-1]["content"].strip()) + "\n"
    assert wanted.strip() and capsys.readouterr().out == wanted
