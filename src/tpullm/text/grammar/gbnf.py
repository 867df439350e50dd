"""Parse GBNF, the grammar format of llama.cpp, and write it as Lark. llguidance's converter misreads some."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NoReturn

from tpullm.errors import RequestError
from tpullm.text.grammar.lark import check_lark_size, escape, may_match, quantifier

MAX_ROUNDS = 12  # After these, every terminal is one character: as exact, and slower.

_SPACE = r"(?:[\s\ufeff]|#[^\r\n]*)*+"
_TOKEN = re.compile(
    rf"""{_SPACE}(?:
        (?P<rule>[\w-]+)\s*::= | (?P<name>[\w-]+)
        | "(?P<text>(?:\\.|[^"\\])*+)" | \[(?P<set>(?:\\.|[^\]\\])*+)\]
        | \{{(?P<count>\s*\d{{1,9}}\s*(?:,\s*\d{{0,9}}\s*)?)\}} | (?P<mark>.|\Z)
    )""".replace("#", r"\#"),
    re.DOTALL | re.VERBOSE,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_BEYOND_ASCII = r"[^\x00-\x7f]"


@dataclass(frozen=True, eq=False)
class GbnfNode:
    kind: Literal["character", "reference", "sequence", "choice", "repeat"]
    children: tuple["GbnfNode", ...] = ()
    text: str = ""
    """A regex for the character, or the name of the rule."""
    beyond_ascii: bool = False
    least: int = 1
    most: int | None = 1

    @functools.cached_property
    def references(self) -> frozenset[str]:
        named = [self.text] if self.kind == "reference" else []
        return frozenset(named).union(*(child.references for child in self.children))


def is_gbnf(source: str) -> bool:
    return re.match(rf"{_SPACE}[\w-]+\s*::=", source) is not None


def parse_gbnf(source: str) -> dict[str, GbnfNode]:
    """Return the rules that `root` uses, `root` first, without the branches that could never end."""
    rules = _used(_GbnfParser(source).rules())
    users = defaultdict(list)
    for name, body in rules.items():
        for reference in body.references:
            users[reference].append(name)
    finite: set[str] = set()
    candidates = set(rules)
    while proved := {name for name in candidates - finite if _pruned(rules[name], finite)}:
        finite |= proved
        candidates = {user for name in proved for user in users[name]}
    if "root" not in finite:
        raise RequestError(
            "The GBNF grammar is unsatisfiable: root can never end. Give its recursion a way out."
        )
    return _used({name: kept for name, body in rules.items() if (kept := _pruned(body, finite))})


def _used(rules: dict[str, GbnfNode]) -> dict[str, GbnfNode]:
    names, seen = ["root"], {"root"}
    for name in names:
        if name not in rules:
            raise RequestError(f"The GBNF grammar has no rule named {name}. Define it.")
        names += sorted(rules[name].references - seen)
        seen |= rules[name].references
    return {name: rules[name] for name in names}


def _pruned(node: GbnfNode, finite: set[str]) -> GbnfNode | None:
    """Return what is left of a node if only the `finite` rules match anything."""
    if node.references <= finite:
        return node
    children = tuple(filter(None, (_pruned(child, finite) for child in node.children)))
    if children and (node.kind == "choice" or len(children) == len(node.children)):
        return replace(node, children=children)
    return GbnfNode("sequence") if node.least == 0 else None


class _GbnfParser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tokens = _TOKEN.finditer(source)
        self._token = next(self._tokens)

    def rules(self) -> dict[str, GbnfNode]:
        rules = {}
        while name := self._token["rule"]:
            self._advance()
            rules[name] = self._choice()
        if self._token["mark"] != "":
            self._refuse(f"{self._token['mark']} is unclosed or out of place")
        return rules

    def _advance(self) -> None:
        self._token = next(self._tokens)

    def _choice(self) -> GbnfNode:
        branches = [self._sequence()]
        while self._token["mark"] == "|":
            self._advance()
            branches.append(self._sequence())
        return branches[0] if len(branches) == 1 else GbnfNode("choice", tuple(branches))

    def _sequence(self) -> GbnfNode:
        items: list[GbnfNode] = []
        while True:
            if items and (counts := self._counts()):
                repeated = items.pop()
                item = GbnfNode("repeat", (repeated,), least=counts[0], most=counts[1])
                items.append(item if item.most != 0 else GbnfNode("sequence"))
            elif atom := self._atom():
                items.append(atom)
            else:
                return items[0] if len(items) == 1 else GbnfNode("sequence", tuple(items))
            self._advance()

    def _counts(self) -> tuple[int, int | None] | None:
        if not self._token["count"]:
            return _COUNTS.get(self._token["mark"])
        counts = self._token["count"].split(",")
        least = int(counts[0])
        most = int(counts[-1]) if counts[-1].strip() else None
        if most is not None and least > most:
            self._refuse(f"{{{least},{most}}} runs backwards")
        return least, most

    def _atom(self) -> GbnfNode | None:
        token = self._token
        if token["name"]:
            return GbnfNode("reference", text=token["name"])
        if token["text"] is not None:
            text = map(self._unescape, re.findall(_CHARACTER, token["text"], re.DOTALL))
            letters = tuple(GbnfNode("character", text=escape(c), beyond_ascii=not c.isascii()) for c in text)
            return letters[0] if len(letters) == 1 else GbnfNode("sequence", letters)
        if token["set"] is not None:
            return self._set(token["set"])
        if token["mark"] == ".":
            return GbnfNode("character", text="(?s:.)", beyond_ascii=True)
        if token["mark"] == "(":
            self._advance()
            group = self._choice()
            if self._token["mark"] != ")":
                self._token = token
                self._refuse("( is unclosed")
            return group
        return None

    def _set(self, members: str) -> GbnfNode:
        negated = members.startswith("^")
        spelt = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members.removeprefix("^"), re.DOTALL)
        ranges = [(self._unescape(first), self._unescape(last or first)) for first, last in spelt]
        if not ranges or any(first > last for first, last in ranges):
            self._refuse(f"[{members:.80}] is empty or has a range that runs backwards")
        inside = "".join(f"{escape(first)}-{escape(last)}" for first, last in ranges)
        regex = f"[^{inside}]" if negated else f"[{inside}]"
        if negated and min(ranges)[0] == "\0" and may_match([f"/{regex}/"]) == [False]:
            self._refuse(f"[{members:.80}] has no character")
        return GbnfNode("character", text=regex, beyond_ascii=negated or max(b for _, b in ranges) > "\x7f")

    def _unescape(self, spelt: str) -> str:
        if len(spelt) > 2:
            code = int(spelt[2:], 16)
            if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
                self._refuse(f"{spelt} is a surrogate or too large, and not a character")
            return chr(code)
        if len(spelt) == 2 and spelt[1].isalnum():
            return _CONTROLS.get(spelt[1]) or self._refuse(f"{spelt} is not an escape")
        return spelt[-1]

    def _refuse(self, problem: str) -> NoReturn:
        line = self._source.count("\n", 0, self._token.end()) + 1
        raise RequestError(f"The grammar is not valid GBNF on line {line}: {problem}.")


def gbnf_to_lark(rules: dict[str, GbnfNode]) -> str:
    """Write the rules with terminals as long as they can safely be.

    llguidance is fast inside a terminal, but its lexer is greedy: it stays in one for as long as any can go
    on. GBNF has no lexer. So each part without recursion starts as a terminal, and is split for as long as
    the lexer could run through it past the end of another. Single characters never need splitting.
    """
    writer = _GbnfWriter(rules)
    nodes = [node for body in rules.values() for node in _walk(body)]
    by_character = writer.lark(split=set(nodes))
    check_lark_size(by_character)
    # No terminal can hold recursion.
    split = {node for node in nodes if not node.references <= writer.flat_rules.keys()}
    if not split:
        return writer.lark(split)
    followers = _followers(rules, nodes)
    for _ in range(MAX_ROUNDS):
        lark = writer.lark(split)
        if not (overrunning := writer.overrunning(followers)):
            return lark
        split.update(overrunning, (rules[node.text] for node in overrunning if node.kind == "reference"))
    return by_character


class _GbnfWriter:
    def __init__(self, rules: dict[str, GbnfNode]) -> None:
        self._rules = rules
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._terminals: dict[str, list[GbnfNode]] = {}  # Where the latest grammar uses each.
        self._terminal = functools.cache(self._as_terminal)
        self._is_empty = functools.cache(self._has_no_character)

    def lark(self, split: set[GbnfNode]) -> str:
        self._terminals = defaultdict(list)
        names, seen, lines = ["root"], {"root"}, ["start: r0"]

        def write(node: GbnfNode) -> str:
            if node not in split and self._is_empty(node):
                return '""'  # llguidance panics on a terminal that matches only this.
            if node.kind == "character" or node not in split:
                self._terminals[self._terminal(node)].append(node)
                return self._terminal(node) if node.kind == "character" else numbers[self._terminal(node)]
            if node.kind != "reference":
                return _join(node, map(write, node.children))
            if node.text not in seen:
                seen.add(node.text)
                names.append(node.text)
            return f"r{self._numbers[node.text]}"

        numbers: dict[str, str] = defaultdict(lambda: f"T{len(numbers)}")
        for name in names:
            lines.append(f"r{self._numbers[name]}: {write(self._rules[name])}")
        lines += [f"{name}: {terminal}" for terminal, name in numbers.items()]
        return "\n".join([*lines, self._definitions if numbers else ""])

    def overrunning(self, followers: dict[GbnfNode, str]) -> list[GbnfNode]:
        """Find the terminals that can match a whole terminal, a character that may follow it, and more."""
        ends = dict.fromkeys(
            f"(({terminal}) & /(?s:.+)/) /{followers[node]}/"
            for terminal, nodes in self._terminals.items()
            for node in nodes
            if followers[node]
        )
        long = [terminal for terminal, nodes in self._terminals.items() if nodes[0].kind != "character"]
        if not ends:
            return []
        definitions = f"OVERRUN: ({' | '.join(ends)}) /(?s:.*)/\n{self._definitions}"
        overruns = may_match([f"({terminal}) & OVERRUN" for terminal in long], definitions)
        return [node for terminal in compress(long, overruns) for node in self._terminals[terminal]]

    @functools.cached_property
    def flat_rules(self) -> dict[str, GbnfNode]:
        """The rules that lead to no recursion."""
        flat: dict[str, GbnfNode] = {}
        waiting = dict(self._rules)
        while ready := [name for name, body in waiting.items() if body.references <= flat.keys()]:
            flat |= {name: waiting.pop(name) for name in ready}
        return flat

    @functools.cached_property
    def _definitions(self) -> str:
        lines = (f"R{self._numbers[name]}: {self._terminal(body)}" for name, body in self.flat_rules.items())
        return "\n".join(lines)

    def _has_no_character(self, node: GbnfNode) -> bool:
        return node.kind != "character" and all(map(self._is_empty, _inner(node, self._rules)))

    def _as_terminal(self, node: GbnfNode) -> str:
        if node.kind == "reference":
            return f"R{self._numbers[node.text]}"
        if node.kind == "character":
            return f"/{node.text}/"
        if node.kind == "sequence" and {child.kind for child in node.children} == {"character"}:
            return f"/(?:{''.join(child.text for child in node.children)})/"
        return _join(node, map(self._terminal, node.children))


def _join(node: GbnfNode, children: Iterable[str]) -> str:
    if not node.children:
        return '""'
    if node.kind == "repeat":
        (child,) = children
        count = quantifier(node.least, node.most)
        return f"({child}){count}" if node.children[0].kind in ("repeat", "sequence") else child + count
    return f"({' | '.join(children)})" if node.kind == "choice" else " ".join(children)


def _inner(node: GbnfNode, rules: dict[str, GbnfNode]) -> tuple[GbnfNode, ...]:
    return (rules[node.text],) if node.kind == "reference" else node.children


def _walk(node: GbnfNode) -> Iterator[GbnfNode]:
    """Yield a node and those below it, parents before their children."""
    yield node
    for child in node.children:
        yield from _walk(child)


def _followers(rules: dict[str, GbnfNode], nodes: list[GbnfNode]) -> dict[GbnfNode, str]:
    """Return a regex for the characters that may come after each node, by FIRST and FOLLOW bit sets."""
    texts = dict.fromkeys([_BEYOND_ASCII, *(node.text for node in nodes if node.kind == "character")])
    bits = {text: 2 << index for index, text in enumerate(texts)}
    empty = 1
    inner = {node: _inner(node, rules) for node in nodes}
    first, after = dict.fromkeys(nodes, 0), dict.fromkeys(nodes, 0)

    def then(head: int, tail: int) -> int:
        return head & ~empty | tail if head & empty else head

    def start(node: GbnfNode) -> int:
        if node.kind == "character":
            # The lexer reads bytes, and characters beyond ASCII may share their first.
            return bits[node.text] | bits[_BEYOND_ASCII] * node.beyond_ascii
        starts = (first[child] for child in inner[node])
        if node.kind == "sequence":
            return functools.reduce(then, starts, empty)
        return functools.reduce(operator.or_, starts, empty * (node.least == 0))

    previous = None
    while previous != (first, after):
        previous = dict(first), dict(after)
        for node in reversed(nodes):
            first[node] = start(node)
        for node in nodes:
            following = after[node] | (first[node] & ~empty if node.most != 1 else 0)
            for child in reversed(inner[node]):
                after[child] |= following
                if node.kind == "sequence":
                    following = then(first[child], following)
    masks = set(after.values())
    regexes = {mask: "|".join(text for text, bit in bits.items() if mask & bit) for mask in masks}
    return {node: regexes[mask] for node, mask in after.items()}
