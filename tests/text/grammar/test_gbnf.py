import itertools
import random

import pytest

from tpullm.errors import RequestError
from tpullm.text.grammar.gbnf import gbnf_to_lark, parse_gbnf

LETTERS, LONGEST = "abéè", 4
TEXTS = ["".join(text) for size in range(LONGEST + 1) for text in itertools.product(LETTERS, repeat=size)]
ATOMS = {'"a"': ["a"], '"ab"': ["ab"], '"é"': ["é"], '"aè"': ["aè"], '""': [""], "[ab]": "ab", "[^a]": "béè"}
COUNTS = {"*": range(LONGEST + 1), "+": range(1, LONGEST + 1), "?": (0, 1), "{2}": (2,), "{1,2}": (1, 2)}
NAMES = ["root", "a-b", "A_B"]


def joined(first, second):
    return {a + b for a in first for b in second if len(a + b) <= LONGEST}


def random_expression(rng, depth):
    """GBNF, and a function from each rule's short texts to the expression's."""
    kind = rng.choice(["atom", "atom", "name"] + ["sequence", "sequence", "choice", "repeat"] * depth)
    if kind == "atom":
        atom = rng.choice(list(ATOMS))
        return atom, lambda rules: set(ATOMS[atom])
    if kind == "name":
        name = rng.choice(NAMES)
        return name, lambda rules: rules[name]
    (a, first), (b, second) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    if kind == "sequence":
        return f"{a} {b}", lambda rules: joined(first(rules), second(rules))
    if kind == "choice":
        return f"({a} | {b})", lambda rules: first(rules) | second(rules)
    count = rng.choice(list(COUNTS))

    def repeated(rules):
        powers = list(itertools.accumulate([first(rules)] * max(COUNTS[count]), joined, initial={""}))
        return set().union(*(powers[times] for times in COUNTS[count]))

    return f"({a}){count}", repeated


def test_random_grammars_accept_exactly_what_they_derive(byte_model):
    sizes = []
    for seed in range(60):
        rng = random.Random(seed)
        rules = {name: [random_expression(rng, 2) for _ in range(2)] for name in NAMES}
        source = "\n".join(f"{name} ::= {a[0]} | {b[0]}" for name, (a, b) in rules.items())
        derived, previous = {name: set() for name in NAMES}, None
        while derived != previous:
            previous = derived
            derived = {name: a[1](derived) | b[1](derived) for name, (a, b) in rules.items()}
        try:
            accepted = byte_model.accepted(byte_model.compile("grammar", source), TEXTS)
        except RequestError as error:
            assert "unsatisfiable" in str(error), source
            accepted = []
        assert set(accepted) == derived["root"], source
        sizes.append(len(accepted))
    assert sum(size > 3 for size in sizes) > 20


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ("root ::= .+", ["a\nb"], [""]),
        (r"root ::= [a\-z] [+-] [^-]", ["-+a", "z-é"], ["b+a", "a,a", "a+-"]),
        (r'root ::= [&&~\]] "\x41\t\\/" [\x00-\x01]', ["&A\t\\/\0", "]A\t\\/\1"], ["aA\t\\/\0"]),
        ('# start: here\r\nroot ::= start\r\n  | "#" {0} "#"\r\nstart ::= "a"{ 2, }', ["#", "aaa"], ["a"]),
        (
            'root ::= "<t>" [^\\n]* "</t>" v\nv ::= [0-9] | "[" v "]"',
            ["<t>a</t>1", "<t></t>[</t>[[1]]"],
            ["<t>a</t>", "<t>a</t>[1"],
        ),
    ],
)
def test_edges_of_gbnf(byte_model, source, good, bad):
    assert byte_model.accepted(byte_model.compile("grammar", source), good + bad) == good


def test_a_terminal_that_cannot_overrun_stays_whole():
    source = r"""
        root ::= gap (text | "[" gap root ("," root)* gap "]") gap
        text ::= "'" [^']* "'"
        gap ::= " "*
    """
    rules = [line for line in gbnf_to_lark(parse_gbnf(source)).splitlines() if line.startswith("r")]
    assert len(rules) == 2 and not any("[^" in rule for rule in rules)
