"""Check each kind of constraint, and write it as an llguidance grammar."""

import json
import re
from typing import Any, NoReturn

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from tpullm.errors import RequestError
from tpullm.sampling.json_schema import strict_schema
from tpullm.sampling.patterns import narrow_pattern
from tpullm.sampling.repetition import LARK_TEXT, check_lark_size

MAX_CHOICES = 10_000

_JSON_LAYOUT = {
    # At most one space after a comma or colon, and none elsewhere: free whitespace lets a model loop on it.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # With \u, a declared key could be spelt another way and pass for an additional one.
    "json_allowed_escapes": 'nrbtf\\"',
}
# Extensions of llguidance's that would emit special tokens, skip the schema checks, or prevent rollback.
_LARK_REFUSED = re.compile(
    r"<[^<>\s]+>|%json\b|@\w+|\b(?:stop|max_tokens|temperature)(?=\s*=)|%llguidance(?!\s*\{\s*\})"
)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


def to_llguidance(kind: str, source: str) -> str:
    _check_characters(source, kind)
    match kind:
        case "json":
            return _from_schema(strict_schema(_parse_json(source, kind)))
        case "json_object":
            return _from_schema({"type": "object"})
        case "regex":
            return LLMatcher.grammar_from_regex(narrow_pattern(source, "The regex"))
        case "choice":
            return _from_choices(_parse_json(source, kind))
        case "grammar":
            return _from_lark(source) if is_lark_syntax(source) else _from_gbnf(source)
    raise RequestError(f"{kind!r} is no kind of constraint. Use json, json_object, regex, choice or grammar.")


def _check_characters(text: str, kind: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The {kind} constraint has a lone surrogate, {text[error.start]!a}, which is not a character. "
            "Remove it."
        ) from None


def _parse_json(source: str, kind: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        value = json.loads(source, parse_constant=refuse)
        text = json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The {kind} constraint is not valid JSON: {error}.") from None
    _check_characters(text, kind)
    return value


def _from_schema(schema: dict[str, Any]) -> str:
    return json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": _JSON_LAYOUT}}]})


def _from_choices(choices: object) -> str:
    if not isinstance(choices, list) or not choices or not all(isinstance(text, str) for text in choices):
        raise RequestError(f"choice must be a non-empty list of strings, not {choices!r:.80}.")
    if len(choices) > MAX_CHOICES:
        raise RequestError(
            f"choice has {len(choices):,} strings, and the limit is {MAX_CHOICES:,}. Give fewer."
        )
    literals = (re.sub("[^0-9A-Za-z]", lambda match: f"\\x{{{ord(match[0]):x}}}", text) for text in choices)
    return LLMatcher.grammar_from_regex(f"(?:{'|'.join(literals)})")


def _from_lark(source: str) -> str:
    code = re.sub(LARK_TEXT, lambda match: match[0] if match[0].startswith("<") else " ", source)
    if refused := _LARK_REFUSED.search(code):
        line = code.count("\n", 0, refused.start()) + 1
        raise RequestError(
            f"The grammar uses {refused[0]} on line {line}, which is not supported. "
            "Write it with rules, strings and regular expressions."
        )
    check_lark_size(source)
    return LLMatcher.grammar_from_lark(source)


def _from_gbnf(source: str) -> str:
    try:
        lark = gbnf_to_lark(_GBNF_ESCAPE.sub(_unescape, source))
    except Exception as error:  # The converter raises plain Exceptions.
        raise RequestError(
            f"The grammar is not valid GBNF: {error}. A Lark grammar needs a rule named `start`."
        ) from None
    # Terminals match greedily, so `[a-z]+ "ing"` never ends as two of them. As one, it is exact.
    whole = _from_lark(re.sub(r"(?m)^start:", "start: WHOLE_TEXT_\nWHOLE_TEXT_:", lark))
    return _from_lark(lark) if LLMatcher.validate_grammar(whole) else whole


def _unescape(match: re.Match[str]) -> str:
    r"""The converter drops the leading zeros of \u escapes, which changes their meaning."""
    if not (digits := match[1] or match[2]):
        return match[0]
    code = int(digits, 16)
    if 0xD800 <= code < 0xE000:
        raise ValueError(f"{match[0]} is a surrogate, not a character")
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
