import itertools
import json
import random
import re

import pytest

from tpullm.errors import RequestError

LETTERS = 'aB1 -"\\\n/é٣\xa0'
MEMBERS = [*'aB1 "/é&~#', "a-z", "+--", r"\-", r"\\", r"\n", r"\x00-\x1f", r"\u00e9", r"\]"]
SHORTHANDS = [r"\d", r"\w", r"\s", r"\D", r"\W", r"\S"]
TEXTS = ["".join(letters) for size in range(3) for letters in itertools.product(LETTERS, repeat=size)]


def random_class(rng):
    members = rng.sample(MEMBERS + SHORTHANDS, rng.randint(1, 3))
    return f"[{rng.choice(['', '^'])}{''.join(members)}]"


def random_pattern(rng, depth=1):
    """A pattern, and one in which each class has only the letters that it has with and without re.ASCII."""
    items = []
    for _ in range(rng.randint(1, 2)):
        if depth and rng.random() < 0.25:
            first, second = random_pattern(rng, 0), random_pattern(rng, 0)
            pair = [f"({a}|{b}|)" for a, b in zip(first, second, strict=True)]
        else:
            atom = rng.choice([random_class(rng)] * 8 + SHORTHANDS + [".", "a", '"', r"\\", "/", r"(\w|\W)"])
            pair = [atom, f"(?:(?={atom})(?a:{atom}))"]
        count = rng.choice(["", "", "*", "+", "?", "{2}", "{0,1}?"])
        items.append([text + count for text in pair])
    return ["".join(texts) for texts in zip(*items, strict=True)]


def accepted(model, kind, source, texts):
    try:
        return model.accepted(model.compile(kind, source), texts)
    except RequestError as error:
        assert "unsatisfiable" in str(error), source
        return []


@pytest.mark.filterwarnings("ignore:Possible")
def test_patterns_match_exactly_what_python_matches(byte_model):
    quoted = {json.dumps(text, ensure_ascii=False): text for text in TEXTS}
    keyed = {f"{{{key}:1}}": text for key, text in quoted.items() if "\\" not in key}
    for seed in range(25):
        rng = random.Random(seed)
        flags = rng.choice(["", "", "(?s)", "(?i)"])
        pattern, narrowed = random_pattern(rng)
        expected = [text for text in TEXTS if re.fullmatch(flags + narrowed, text)]
        assert accepted(byte_model, "regex", flags + pattern, TEXTS) == expected, flags + pattern

        start, end = rng.choice(["^", "^", ""]), rng.choice(["$", "$", ""])
        search = re.compile(flags + start + narrowed + r"\Z" * len(end)).search
        inner = {"type": "string", "pattern": flags + start + pattern + end}
        outer = {"type": "object", "properties": {"id": {}}, "propertyNames": inner}
        for schema, texts in ((inner, quoted), (outer, keyed)):
            expected = [spelt for spelt, text in texts.items() if search(text)]
            assert accepted(byte_model, "json", json.dumps(schema), texts) == expected, schema


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"[\w\W]*", ["café\n"], []),
        (r"(?:\s|\S)+", ["a\xa0b"], [""]),
        (r"[^\W\d]+", ["a_"], ["1", "é"]),
        (r"[\w-.]+", ["a-."], [","]),
        (r"\p{Greek}[[:digit:]]\x{e9}", ["λ1é"], ["a1é"]),
        ("(?x) a  # a [note\n [ #] \\  b", ["a  b", "a# b"], ["ab", "a\n  b"]),
    ],
)
def test_edges_of_patterns(byte_model, pattern, good, bad):
    assert byte_model.accepted(byte_model.compile("regex", pattern), good + bad) == good
