"""Write GBNF as Lark, with terminals as long as they can safely be.

llguidance is fast inside a terminal, but its lexer is greedy: it stays in one for as long as any can go on.
GBNF has no lexer. So each part without recursion starts as a terminal, and is split for as long as the lexer
could run through it past the end of another. Single characters never need splitting.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress

from tpullm.text.grammar.gbnf import GbnfNode
from tpullm.text.grammar.lark import may_match, quantifier
from tpullm.text.grammar.size_limits import check_lark_size

MAX_ROUNDS = 12  # After these, every terminal is one character: as exact, and slower.

_BEYOND_ASCII = r"[^\x00-\x7f]"


def gbnf_to_lark(rules: dict[str, GbnfNode]) -> str:
    writer = _GbnfWriter(rules)
    nodes = [node for body in rules.values() for node in _walk(body)]
    by_character = writer.lark(split=set(nodes))
    check_lark_size(by_character)
    split = writer.recursive(nodes)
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
        self._terminals: dict[
            str, list[GbnfNode]
        ] = {}  # Those of the latest grammar, and where each is used.
        self._terminal = functools.cache(self._as_terminal)
        self._is_empty = functools.cache(self._has_no_character)

    def recursive(self, nodes: list[GbnfNode]) -> set[GbnfNode]:
        """Return the nodes that lead to recursion, which no terminal can hold."""
        return {node for node in nodes if not node.references <= self._flat.keys()}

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
    def _flat(self) -> dict[str, GbnfNode]:
        """The rules that lead to no recursion."""
        flat: dict[str, GbnfNode] = {}
        while ready := {
            name: body
            for name, body in self._rules.items()
            if name not in flat and body.references <= flat.keys()
        }:
            flat |= ready
        return flat

    @functools.cached_property
    def _definitions(self) -> str:
        lines = (f"R{self._numbers[name]}: {self._terminal(body)}" for name, body in self._flat.items())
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
    regexes = {
        mask: "|".join(text for text, bit in bits.items() if mask & bit) for mask in set(after.values())
    }
    return {node: regexes[mask] for node, mask in after.items()}
