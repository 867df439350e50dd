"""Stop rules, masks and penalties, through an engine that says what it is told to."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import greedy, run
from tpullm import Engine
from tpullm.testing import ToyModel

EOS = 9
MODEL = ToyModel(vocab_size=10, eos_token_id=EOS, letters=True)


def saying(script, **fields):
    """Prefers the letters of `script`, where "$" is EOS, and else the letter i."""

    def prefer(output_ids, logits):
        wanted = (script + "i" * 99)[len(output_ids)]
        logits[8] += 50
        logits[EOS if wanted == "$" else ord(wanted) - ord("a")] += 100
        return logits

    return greedy(**{"max_tokens": len(script), "logits_processors": [prefer], **fields})


def complete(params, prompt=(0,)):
    return Engine(MODEL, num_blocks=8).generate([prompt], params)[0].outputs[0]


@pytest.mark.parametrize(
    ("script", "fields", "text", "length", "finish", "reason"),
    [
        ("ab$c", {}, "ab", 3, "stop", None),
        ("ab$c", {"ignore_eos": True}, "abc", 4, "length", None),
        ("ab$c", {"ignore_eos": True, "skip_special_tokens": False}, "abjc", 4, "length", None),
        ("a$cd", {"ignore_eos": True, "stop_token_ids": [2]}, "a", 3, "stop", 2),
        ("abcd", {"stop": ["cd", "bc"]}, "a", 3, "stop", "bc"),
        ("abcd", {"stop": "bc", "include_stop_str_in_output": True}, "abc", 3, "stop", "bc"),
        ("abcd", {"stop": "de"}, "abcd", 4, "length", None),
        ("ab$c", {"stop": "bb"}, "ab", 3, "stop", None),
        ("a$b$", {"min_tokens": 2}, "aib", 4, "stop", None),
        ("cabc", {"min_tokens": 2, "stop_token_ids": [2]}, "iab", 4, "stop", 2),
        ("abab", {"min_tokens": 2, "stop": "ab"}, "ab", 4, "stop", "ab"),
        ("$$", {"min_tokens": 2, "allowed_token_ids": [EOS]}, "", 1, "stop", None),
        ("abcb", {"bad_words": ["ab", "c"]}, "aiib", 4, "length", None),
        ("abc", {"allowed_token_ids": [1, 8]}, "ibi", 3, "length", None),
        ("abc", {"logit_bias": {1: -np.inf, 2: -70}}, "aii", 3, "length", None),
        ("abc", {"detokenize": False}, "", 3, "length", None),
    ],
)
def test_endings(script, fields, text, length, finish, reason):
    output = complete(saying(script, **fields))
    assert (output.text, len(output.token_ids), output.finish_reason, output.stop_reason) == (
        text,
        length,
        finish,
        reason,
    )


@given(
    st.text("abc", min_size=1, max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_text_is_held_only_while_it_may_begin_a_stop_string(script, stops):
    engine = Engine(MODEL, num_blocks=8)
    engine.add_request([0], saying(script, stop=stops))
    *partial, last = [step.outputs[0].outputs[0] for step in run(engine)]
    for length, output in enumerate(partial, 1):
        held = max(
            n for n in range(length + 1) if any(s.startswith(script[length - n : length]) for s in stops)
        )
        assert output.text == script[: length - held]
    end, start = min(
        [(script.find(s) + len(s), script.find(s)) for s in stops if s in script] or [(len(script),) * 2]
    )
    assert (last.text, len(last.token_ids)) == (script[:start], end)
    assert "".join(engine.stream([0], saying(script, stop=stops))) == last.text


def test_penalties_follow_processors_and_only_repetition_counts_the_prompt():
    def fixed(**fields):
        logits = np.array([4, 3.5, 2.2, -9, -9, -9, -9, -9, -9, -9])
        return complete(greedy(4, logits_processors=[lambda ids, _: logits], **fields)).text

    assert fixed() == "aaaa"
    assert fixed(repetition_penalty=2) == "bcaa"
    assert fixed(presence_penalty=1) == "abaa"
    assert fixed(frequency_penalty=1) == "abab"


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda ids, logits: 1 / 0, "raised ZeroDivisionError"),
        (lambda ids, logits: None, "returned None"),
        (lambda ids, logits: logits[1:], r"shape (9,)"),
        (lambda ids, logits: logits * np.nan, "NaN"),
        (lambda ids, logits: logits - np.inf, "may permit none"),
    ],
)
def test_a_bad_processor_fails_its_own_request(processor, message):
    bad, good = Engine(MODEL, num_blocks=8).generate(
        [[0], [0]], [greedy(logits_processors=[processor]), saying("abc")]
    )
    assert bad.outputs[0].finish_reason == "error" and message in bad.outputs[0].error
    assert good.outputs[0].text == "abc"
