"""Stop strings and special tokens."""

import pytest

from tpullm.sched.rules import Text
from tpullm.testing.toy import spelling_tokenizer
from tpullm.text.tokenizers.detokenizer import Detokenizer

SPELLINGS = {"S": "<start>", "E": "<end>", "s": "<start>", "a": "a", "b": "b", "n": "\n"}
TOKENIZER = spelling_tokenizer({ord(key): text.encode() for key, text in SPELLINGS.items()}, list(b"SE"))


@pytest.mark.parametrize(
    ("tokens", "stops", "skip", "include", "text", "stop"),
    [
        ("aSb", ["<start>"], True, False, "a", "<start>"),
        ("aSb", ["<start>"], False, False, "a", "<start>"),
        ("asb", ["<start>"], True, False, "a", "<start>"),
        ("aESb", ["<start>"], True, True, "a<start>", "<start>"),
        ("aEnSb", ["<end>\n<start>"], True, False, "a", "<end>\n<start>"),
        ("SanSb", ["<start>b"], True, False, "a\n", "<start>b"),
        ("aS", ["<start>b"], True, False, "a", None),
        ("aSbE", ["<", "art", "end"], True, False, "ab", None),
        ("SaEb", ["ab", "<start>b"], True, False, "", "ab"),
    ],
)
def test_a_stop_string_may_name_a_special_token(tokens, stops, skip, include, text, stop):
    growing = Text(Detokenizer(TOKENIZER, [], skip), stops, include)
    found = next(filter(None, (growing.push(ord(key), may_stop=True) for key in tokens)), None)
    if not found:
        growing.flush()
    assert ("".join(growing.pieces), found) == (text, stop)
