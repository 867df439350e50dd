"""Terminals for the text of a string, as each kind of quotes spells it."""

from collections.abc import Iterable
from dataclasses import dataclass

from tpullm.errors import RequestError
from tpullm.text.grammar import json_scalars as scalars
from tpullm.text.grammar.json_schema import Fit
from tpullm.text.grammar.lark import escape, is_possible, is_tractable, quantifier
from tpullm.text.grammar.patterns import ANY_CHARACTER, Pattern
from tpullm.text.grammar.schema_cases import SchemaCase
from tpullm.text.grammar.string_formats import text_patterns

_HEX = "[0-9a-fA-F]"
_USUAL_ESCAPE = r'\\[nrbtf"\\]'
# A surrogate pair is one character.
_UNICODE_ESCAPE = rf"\\u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}"
_JSON_ESCAPE = rf"{_USUAL_ESCAPE}|\\\x2f|{_UNICODE_ESCAPE}"
_PYTHON_ESCAPE = rf"\\(?:[^xuU]|x{_HEX}{{2}}|U{_HEX}{{8}}|[0-7]{{2,3}}|N\{{[^}}]+\}})|{_UNICODE_ESCAPE}"


@dataclass(frozen=True)
class Quotes:
    mark: str
    escaped: str = ""
    """The ASCII characters that cannot stand for themselves."""
    escape: str = ""
    """A regex for the escape of any one character."""

    def any_text(self) -> str:
        return f"/{self._spell(ANY_CHARACTER, escapes=True)}*/"

    def constants(self, texts: Iterable[str], fit: Fit) -> str:
        """Return a terminal for these texts."""
        spelt = ("".join(self._constant(character, fit) for character in text) for text in texts)
        return f"/(?:{'|'.join(spelt)})/"

    def matching(self, pattern: Pattern, widest: bool) -> str:
        """Return a terminal for the texts that hold a pattern. If `widest`, any escape fits a class."""
        return f"/{pattern.for_text(lambda characters: self._spell(characters, widest), widest)}/"

    def texts(self, case: SchemaCase, fit: Fit) -> str | None:
        """Return a terminal for the strings of a case that has no constants, unless there are none."""
        if not scalars.restricts_strings(case):
            return self.any_text()
        least, most = case.counts("Length")
        if most is not None and least > most:
            return None
        terms, widest = [], fit is Fit.WIDE
        sources = [source for name in case.values("format") for source in text_patterns(name, widest)]
        for pattern in (*case.values("pattern"), *(Pattern(source, "A format") for source in sources)):
            try:
                terms.append(self.matching(pattern, widest))
            except RequestError:
                if fit is Fit.STRICT:
                    raise
        if least or most is not None or not terms:
            terms.append(f"/{self._spell(ANY_CHARACTER, escapes=True)}{quantifier(least, most)}/")
        while fit is not Fit.STRICT and len(terms) > 1 and not is_tractable(" & ".join(terms)):
            terms.pop()
        terminal = f"({' & '.join(terms)})"
        return terminal if is_possible(terminal) else None

    def _spell(self, characters: str, escapes: bool) -> str:
        plain = f"[{characters}&&[^{escape(self.escaped)}]]" if self.escaped else characters
        return f"(?:{plain}|{self.escape})" if self.escape and escapes else plain

    def _constant(self, character: str, fit: Fit) -> str:
        """Return a regex for the ways to write one character."""
        if not self.escape:
            return escape(character)
        usual = f"\\{character}" if character == self.mark else scalars.spell(character)[1:-1]
        if fit is not Fit.WIDE:
            return escape(usual if character in self.escaped else character)
        units = character.encode("utf-16-be").hex(" ", 2).split()
        ways = ["".join(rf"\\u{_either_case(unit)}" for unit in units)]
        if character not in self.escaped:
            ways.append(escape(character))
        if character in "/'\"":
            ways.append(escape(f"\\{character}"))
        elif usual != character:
            ways.append(escape(usual))
        if self.escape == _PYTHON_ESCAPE and not (character.isascii() and character.isprintable()):
            ways.append(escape(ascii(character)[1:-1]))
        return f"(?:{'|'.join(ways)})"


def _either_case(digits: str) -> str:
    return "".join(digit if digit.isdigit() else f"[{digit}{digit.upper()}]" for digit in digits)


_CONTROLS = "".join(map(chr, range(32)))
UNQUOTED = Quotes("")
USUAL_DOUBLE = Quotes('"', f'"\\{_CONTROLS}\x7f', _USUAL_ESCAPE)
USUAL_SINGLE = Quotes("'", f"'\\{_CONTROLS}\x7f", rf"{_USUAL_ESCAPE}|\\'")
JSON_DOUBLE = Quotes('"', f'"\\{_CONTROLS}', _JSON_ESCAPE)
PYTHON_DOUBLE = Quotes('"', '"\\\n\r', _PYTHON_ESCAPE)
PYTHON_SINGLE = Quotes("'", "'\\\n\r", _PYTHON_ESCAPE)
