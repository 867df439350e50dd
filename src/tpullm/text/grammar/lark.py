"""Write llguidance's Lark, ask llguidance about pieces of it, and bound the text that they can force."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count

from llguidance import LLMatcher, LLTokenizer

from tpullm.errors import RequestError

MAX_RULES = 40_000  # llguidance numbers a grammar's symbols in 16 bits, and adds some of its own.
# llguidance gives a rule a parameter of 64 bits, and expands the rule only for the values that a text
# reaches. In `any_order` a bit says that a member has been written, and the last 8 count optional members.
MAX_TRACKED = 56
_COUNTER, _MAX_COUNT = f"[{MAX_TRACKED}:64]", 255
# With the condition "true", llguidance may inline a rule and lose what it does to the parameter.
_ALWAYS = f"%if ge({_COUNTER}, 0)"
# llguidance spells forced text out in full before each mask, so `a{1000}{1000}{1000}` would stall a step.
MAX_FORCED_CHARACTERS = 50_000

# Closing marks are optional here, so that malformed text is scanned once; llguidance reports it later.
CHARACTER_CLASS = r"\[\^?\]?(?:\\.|\[:\^?[a-z]+:\]|[^\\\]])*\]?"
LARK_TEXT = r'"(?:\\.|[^"\\\n])*"?|<[^<>\s]+>|(?://|#)[^\n]*|/(?:\\.|[^/\\\n])*/?'
_COUNT = r"\{\s*\d+[\s\d,]*\}"
_REGEX_ITEM = re.compile(rf"\\[xpPuU]\{{\w*\}}|\\.|{CHARACTER_CLASS}|\(\?\w*:|{_COUNT}|[^*+?]", re.DOTALL)
_LARK_ITEM = re.compile(rf"{LARK_TEXT}|{_COUNT}|~\s*\d+|[\w-]+|[()|\[\]]")
_LARK_DEFINITION = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:\.\d+)?(?:\[[^\[\]\n]*\])?[ \t]*:", re.MULTILINE)


def escape(text: str) -> str:
    """Return a regex for exactly `text`, which is also safe in a class and between Lark's slashes."""
    return re.sub("[^0-9A-Za-z]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def one_of(texts: Iterable[str]) -> str:
    """Return a terminal for any of `texts`."""
    return f"/(?:{'|'.join(map(escape, texts))})/"


def quantifier(least: int, most: int | None) -> str:
    """Return a count such as {2,5}, or {2,} if there is no `most`."""
    return f"{{{least},{'' if most is None else most}}}"


def acceptor(lark: str) -> Callable[[str], bool]:
    """Return a test of whether a text is in the grammar."""
    matcher, end = _matcher(lark), _bytes().eos_token
    return lambda text: matcher.validate_tokens([*text.encode(), end]) > len(text.encode())


def may_match(terminals: Sequence[str], definitions: str = "") -> list[bool]:
    """Return False for each terminal that is proved to match no text, and True for the others."""
    labels = [f"{index}:" for index in range(len(terminals))]
    lines = [f'MAY_{index}: "{labels[index]}" ({terminal})' for index, terminal in enumerate(terminals)]
    start = " | ".join(['"none"', *(f"MAY_{index}" for index in range(len(terminals)))])
    matcher = _matcher("\n".join([f"start: {start}", *lines, definitions]))
    # The lexer takes a byte only if some match lies beyond it.
    taken = [matcher.validate_tokens(list(label.encode())) == len(label) for label in labels]
    return [True] * len(terminals) if not matcher.validate_tokens(list(b"none")) else taken


@functools.lru_cache(256)
def is_possible(terminal: str) -> bool:
    """Ask `may_match` about one terminal, and remember the answer."""
    return may_match([terminal])[0]


@functools.lru_cache(256)
def is_tractable(terminal: str) -> bool:
    """Say whether llguidance can tell, within its limits, if the terminal matches any text."""
    return not _matcher(f"start: TEXT\nTEXT: {terminal}").is_error()


def _matcher(lark: str) -> LLMatcher:
    return LLMatcher(_bytes(), lark, log_level=0)


@functools.cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


class Prerequisite(str):
    """A rule that a branch cannot do without, though the branch does not spell it at this place."""


class LarkRules:
    """A grammar in the making.

    A branch is a list of symbols. A rule among them may have a count, as in r1{2,}, or a parameter, as in
    r1::set_bit(0). Each branch of a rule with a parameter ends in a condition, such as "%if bit_clear(0)".
    """

    def __init__(self) -> None:
        self.branches: dict[str, list[list[str]]] = {}
        self._terminals: dict[str, str] = {}
        self._counter = count(1)
        self._parts: list[LarkRules] = []

    def part(self) -> "LarkRules":
        """Return more rules of this grammar, which share its terminals and are pruned by themselves."""
        part = LarkRules()
        part._counter, part._terminals = self._counter, self._terminals
        self._parts.append(part)
        return part

    def terminal(self, definition: str) -> str:
        if definition not in self._terminals:
            self._terminals[definition] = f"T{self._next_number()}"
        return self._terminals[definition]

    def rule(self, *branches: list[str]) -> str:
        name = f"r{self._next_number()}"
        self.branches[name] = list(branches)
        return name

    def _next_number(self) -> int:
        if (number := next(self._counter)) > MAX_RULES:
            raise RequestError(
                f"The schemas make more than {MAX_RULES:,} rules, and a property makes about five. "
                "Give fewer tools, or smaller schemas."
            )
        return number

    def needs(self, branch: list[str]) -> list[str]:
        """List the rules in a branch."""
        names = (symbol.partition("{")[0].partition("::")[0] for symbol in branch)
        return [name for name in names if name in self.branches]

    def finite(self) -> set[str]:
        """Return the rules that match some text. Output that entered any other would never end."""
        ready, waiting = [], defaultdict(list)
        for name, branches in self.branches.items():
            for missing in (set(self.needs(branch)) for branch in branches):
                for needed in missing:
                    waiting[needed].append((name, missing))
                if not missing:
                    ready.append(name)
        for finished in ready:
            for name, missing in waiting.pop(finished, ()):
                missing.remove(finished)
                if not missing:
                    ready.append(name)
        return set(ready)

    def prune(self, finite: set[str]) -> None:
        self.branches = {
            name: [branch for branch in branches if finite.issuperset(self.needs(branch))]
            for name, branches in self.branches.items()
            if name in finite
        }

    def depth(self, start: str) -> int:
        """Measure how far down llguidance goes, as it compiles each rule where it first meets it."""
        stack, seen, deepest = [iter([start])], set(), 0
        while stack:
            deepest = max(deepest, len(stack))
            if (name := next(stack[-1], None)) is None:
                stack.pop()
            elif name not in seen:
                seen.add(name)
                stack.append(chain.from_iterable(map(self.needs, self.branches[name])))
        return deepest

    def lark(self, start: str) -> str:
        terminals = [f"{name}: {definition}" for definition, name in self._terminals.items()]
        return "\n".join([f"start: {start}", *self._lines(), *terminals])

    def _lines(self) -> Iterator[str]:
        for name, branches in self.branches.items():
            written = [
                [symbol for symbol in branch if not isinstance(symbol, Prerequisite)] for branch in branches
            ]
            parameter = "::_" if any(branch[-1].startswith("%if ") for branch in written) else ""
            yield f"{name}{parameter}: {' | '.join(map(' '.join, written))}"
        for part in self._parts:
            yield from part._lines()


def any_order(
    rules: LarkRules,
    comma: str,
    required: Sequence[str],
    optional: Sequence[str],
    repeatable: Sequence[str] = (),
    fewest: int = 0,
    most: int | None = None,
) -> str:
    """Add a rule for one or more of an object's members in any order, whose size is linear in their number.

    `fewest` and `most` bound the number of those that are not required. Members after the first MAX_TRACKED
    may be left out or repeated.
    """
    first, rest, counted = rules.rule(), rules.rule(), rules.rule()
    num_tracked = min(MAX_TRACKED, len(required) + len(optional))
    for bit, member in enumerate([*required, *optional, *repeatable]):
        is_counted = bit >= len(required)
        if bit < num_tracked:
            written, then = 1 << bit, [f"{rest}::set_bit({bit})", f"%if bit_clear({bit})"]
        else:
            written, then = 0, [f"{rest}::_", _ALWAYS]
        rules.branches[first].append([member, f"{rest}::{written + (is_counted << MAX_TRACKED):#x}"])
        rules.branches[counted if is_counted else rest].append([comma, member, *then])

    has_room = _ALWAYS if most is None or most > _MAX_COUNT else f"%if lt({_COUNTER}, {most})"
    is_whole = f"ge({_COUNTER}, {min(fewest, _MAX_COUNT)})"
    if required:
        is_whole = f"and({is_whole}, is_ones([0:{min(len(required), MAX_TRACKED)}]))"
    rules.branches[rest] += [[f"{counted}::incr({_COUNTER})", has_room], ['""', f"%if {is_whole}"]]
    needed = [*required, counted] if fewest else required
    return rules.rule([*map(Prerequisite, needed), first])


def check_regex_size(pattern: str, name: str) -> None:
    _check_length(_regex_length(pattern), name)


def check_lark_size(source: str) -> None:
    _, *parts = _LARK_DEFINITION.split(source)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))

    @functools.cache
    def item_length(item: str) -> int:
        if item.startswith(("//", "#")):
            return 0
        if item.startswith("/"):
            return _regex_length(item[1:-1])
        if item.startswith('"'):
            return len(item) - 2
        # Taking the body out makes a rule count for nothing inside itself.
        return _forced_length(_LARK_ITEM.findall(bodies.pop(item, "")), item_length)

    try:
        _check_length(item_length("start"), "The grammar")
    except RecursionError:
        raise RequestError("The grammar's rules refer to each other too deeply. Merge some.") from None


def _regex_length(pattern: str) -> int:
    return _forced_length(_REGEX_ITEM.findall(pattern), lambda item: 1)


def _forced_length(items: Iterable[str], item_length: Callable[[str], int]) -> int:
    """Measure the longest branch, with every repetition taken as few times as it allows, or once."""
    outer: list[tuple[int, int]] = []
    longest = branch = last = 0
    for item in items:
        if item == "[" or item.startswith("("):
            outer.append((longest, branch))
            longest = branch = last = 0
        elif item in (")", "]") and outer:
            last = max(longest, branch)
            longest, branch = outer.pop()
            branch += last
        elif item == "|":
            longest, branch, last = max(longest, branch), 0, 0
        elif count := re.match(r"[{~]\s*0*(\d{1,9})", item):
            repeated = min(last * max(1, int(count[1])), MAX_FORCED_CHARACTERS + 1)
            branch, last = branch - last + repeated, repeated
        else:
            last = item_length(item)
            branch += last
    return max(longest, branch)


def _check_length(length: int, name: str) -> None:
    if length > MAX_FORCED_CHARACTERS:
        raise RequestError(
            f"{name} has a branch that needs more than the limit of {MAX_FORCED_CHARACTERS:,} characters. "
            "Lower its repetition counts."
        )
