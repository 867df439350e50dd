"""Keep what users and tools write from becoming the tokens that give a chat its structure.

Before a template sees a text, `BREAK` is put inside whatever could spell such a token. The rendered chat is
tokenized in pieces that are cut there, so the model reads the same characters as ordinary tokens.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

from tpullm.errors import RequestError
from tpullm.text.chat.messages import REASONING, TOOL_ROLES, Message

# Digits pass through tojson, repr and a change of case. They are random so that no text holds them.
BREAK = f"{secrets.randbelow(10**16):020}"

_AUTHORS = ("system", "developer", "assistant")  # These may write the model's own marks, such as <think>.
_KEYS = {"type", "text", "image", "function", "name", "arguments"}  # Rendering looks these up in a message.
_TAG = re.compile(r"[^\w\s].*[^\W\d_].*[^\w\s]")
_FIRST_WORD = re.compile(r"[^\W\d_]+(?=.)(?![^\W\d_])")
_WORD = re.compile(r"\w")


@dataclass(frozen=True)
class TemplateStructure:
    """What a chat template writes by itself."""

    literals: frozenset[str]
    """The texts in its source, and the names that it looks up."""
    plain_chat: str
    pictured_chat: str
    """The same chat with a picture in it."""
    between_turns: str
    """What lies between an assistant's text and the next user's, and the EOS token."""
    deletions: frozenset[str]
    """The texts that it takes out of a message, such as "/think"."""


class ControlTokens:
    """One tokenizer's special tokens, and the other added tokens that its templates use as structure."""

    def __init__(
        self, special: list[str], added: Iterable[str], structure: TemplateStructure, sources: Iterable[str]
    ) -> None:
        spelt = "\n".join([*sources, *structure.literals])
        tokens = {token for token in special if len(token) > 1 and re.search(r"[^\w\s]", token)}
        tokens |= {token for token in added if _is_structure(token, spelt)}
        # A placeholder in a text stands for a picture that is passed beside the prompt.
        pictured = {token for token in tokens if token in structure.pictured_chat}
        self.tokens = tokens - {token for token in pictured if token not in structure.plain_chat}
        self._all = _Spellings(self.tokens, structure.literals | _KEYS, structure.deletions)
        endings = {token for token in self.tokens if token in structure.between_turns}
        self._turn_endings = _Spellings(endings, (), structure.deletions)

    def escape_message(self, message: Message) -> Message:
        """Return a copy with its breaks. An author's text gets them only where it would end the turn."""
        role = message["role"]
        said = ("content", *REASONING) if role in _AUTHORS else ()
        escaped = {
            key: _escaped(value, self._turn_endings if key in said else self._all)
            for key, value in message.items()
        }
        # Some templates make a token of the role, as in "<|" + role + "|>".
        return escaped | {"role": self._all.break_inside(role)}

    def escape(self, data: Any) -> Any:
        """Return a copy of JSON data with breaks in its keys and texts."""
        return _escaped(data, self._all)

    def split(self, text: str) -> list[str]:
        """Take the breaks out of a rendered chat, and cut it at those that lie inside a token's spelling."""
        pieces = text.split(BREAK)
        if len(pieces) == 1:
            return pieces
        plain, breaks = "".join(pieces), list(accumulate(map(len, pieces[:-1])))
        cuts = {0, len(plain)}
        for match in self._all.find(plain):
            cuts.update(breaks[bisect_right(breaks, match.start()) : bisect_right(breaks, match.end() - 1)])
        return [plain[start:end] for start, end in pairwise(sorted(cuts))] or [""]

    def count(self, text: str) -> int:
        """Count the tokens that a text spells."""
        return sum(1 for _ in self._all.find(text))


def without_breaks(text: str) -> str:
    return text.replace(BREAK, "")


def common_start(first: str, second: str) -> str:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return first[:index]
    return first[: len(second)]


class _Spellings:
    """Finds some tokens in a text, whole or in the part that the text could add to its neighbours."""

    def __init__(
        self, tokens: Collection[str], literals: Collection[str], deletions: Collection[str]
    ) -> None:
        """Take the tokens and the template's texts. Its `literals` get no break at their edges."""
        self._pattern = re.compile(_any_of(sorted(tokens)) if tokens else "(?!)")
        self._longest = max(map(len, tokens), default=0)
        # Tokenizers cut text at the end of a word anyway, so a break there seldom changes the ordinary ids.
        self._cuts = {token: word.end() if (word := _FIRST_WORD.search(token)) else 1 for token in tokens}
        bracketed = [token for token in tokens if re.match(r"[^\w\s]", token)]
        halves = [(token[:end], token[end:]) for token in bracketed for end in range(1, len(token))]
        self._prefixes = {prefix for prefix, _ in halves}
        self._unclosed = {prefix for prefix, rest in halves if not _WORD.search(rest)}
        self._initials = re.compile("|".join({re.escape(token[0]) for token in bracketed}) or "(?!)")
        self._literals, self._deletions = literals, deletions
        self._left_open = {prefix for literal in literals for prefix in self._prefixes_at_end(literal)}

    def find(self, text: str) -> Iterator[re.Match[str]]:
        """Yield the longest token that begins at each position, so they may overlap."""
        match = self._pattern.search(text)
        while match:
            yield match
            match = self._pattern.search(text, match.start() + 1)

    def break_inside(self, text: str) -> str:
        return _with_breaks(text, self._cuts_inside(text))

    def break_anywhere(self, text: str) -> str:
        """Break the edges too, where the next text part or the template's own text could finish a token."""
        cuts, core = self._cuts_inside(text), text.strip()  # Templates trim.
        if any(deleted in text for deleted in self._deletions):
            # What is left may close up into a token, as "<SPECIAL/think_11>" does, so each start is broken.
            cuts.update(initial.end() for initial in self._initials.finditer(text))
        if self._prefixes_at_end(core):
            cuts.add(len(text.rstrip()))
        if core not in self._literals and any(self._finishes(start, core) for start in self._left_open):
            cuts.add(len(text) - len(text.lstrip()))
        return _with_breaks(text, cuts)

    def _cuts_inside(self, text: str) -> set[int]:
        return {match.start() + self._cuts[match[0]] for match in self.find(text)}

    def _prefixes_at_end(self, text: str) -> set[str]:
        initials = self._initials.finditer(text, max(0, len(text) - self._longest))
        return self._prefixes.intersection(text[initial.start() :] for initial in initials)

    def _finishes(self, start: str, text: str) -> bool:
        """Say whether `text` would complete a token, as when Qwen3-Coder writes "<" + key + ">"."""
        joined = start + text[: self._longest]
        return bool(text) and (joined in self._unclosed or self._pattern.match(joined) is not None)


def _is_structure(token: str, spelt: str) -> bool:
    """Say whether an added token marks structure. Runs of spaces and Gemma's HTML tags are only text."""
    if not _TAG.fullmatch(token):
        return False
    opening = token.replace("/", "", 1)
    closing = f"{opening[0]}/{opening[1:]}"
    return opening in spelt or closing in spelt or token.strip("<|>") in ("user", *_AUTHORS, *TOOL_ROLES)


def _escaped(data: Any, spellings: _Spellings) -> Any:
    def walk(value: Any) -> Any:
        match value:
            case str():
                return spellings.break_anywhere(value)
            case list():
                return list(map(walk, value))
            case dict():
                return {walk(key): walk(item) for key, item in value.items()}
        return value

    try:
        return walk(data)
    except RecursionError:
        raise RequestError("A message or a tool holds data that is nested too deeply. Flatten it.") from None


def _with_breaks(text: str, cuts: Collection[int]) -> str:
    return BREAK.join(text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)]))


def _any_of(words: list[str]) -> str:
    """Write sorted words as a trie, since `re` would try thousands of plain alternatives one by one."""
    shared = common_start(words[0], words[-1])
    rests = [word[len(shared) :] for word in words]
    branches = [_any_of(list(group)) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
    if not branches:
        return re.escape(shared)
    return f"{re.escape(shared)}(?:{'|'.join(branches)}){'?' if '' in rests else ''}"
