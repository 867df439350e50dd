"""Parse GBNF, the grammar format of llama.cpp. llguidance's converter misreads several of its forms."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NoReturn

from tpullm.errors import RequestError
from tpullm.text.grammar.lark import escape, may_match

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


@dataclass(frozen=True, eq=False)
class GbnfNode:
    kind: Literal["character", "reference", "sequence", "choice", "repeat"]
    children: tuple["GbnfNode", ...] = ()
    text: str = ""
    """A regex for the character, or the name of the rule."""
    beyond_ascii: bool = False
    least: int = 1
    most: int | None = 1

    @cached_property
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
