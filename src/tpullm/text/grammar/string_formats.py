"""What each "format" of a JSON Schema asks of a string. Any name that is not here only annotates."""

from typing import Any

from tpullm.text.grammar.numbers import MAX_DIGITS

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_DIGITS = f"[0-9]{{1,{MAX_DIGITS}}}"
_TIME = rf"[0-9:]{{6}}[0-5][0-9](\.{_DIGITS})?[zZ+-]"


def _base64(digit: str) -> dict[str, str]:
    return {"pattern": f"^({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?$"}


# In llguidance's own keywords.
FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in ("email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    # Its formats allow the year 0, 29 February in any year, a 60th second and endless digits.
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"format": "time", "pattern": f"^{_TIME}"},
    "date-time": {"format": "date-time", "pattern": f"^{_DATE}[Tt]{_TIME}"},
    "duration": {"format": "duration", "pattern": f"^P(T?{_DIGITS}[A-Z])+$"},
    # Pydantic's
    **{f"uuid{n}": {"format": "uuid", "pattern": f"^.{{14}}{n}.{{4}}[89abAB]"} for n in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
}
# Validators or Pydantic check these, so output that ignored them would not be valid.
UNSUPPORTED_FORMATS = frozenset(
    "idn-email idn-hostname iri iri-reference uri-reference uri-template json-pointer "  # noqa: SIM905
    "relative-json-pointer regex name-email multi-host-uri fraction json-string zoneinfo ipv4network "
    "ipv6network ipvanynetwork ipv4interface ipv6interface ipvanyinterface".split()
)

# llguidance knows its formats only between JSON's quotes. These match the usual forms of each.
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_ZONED = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,19}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_BYTE, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_IN_URI = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_UNQUOTED = {
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS}::{_GROUPS}",
    "uri": f"[a-z][a-z0-9+.-]*://{_HOST}(:[0-9]{{1,4}})?([/?]{_IN_URI})?(#{_IN_URI})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "time": _ZONED,
    "date-time": f"[0-9-]{{10}}T{_ZONED}",
    "duration": f"P([0-9]+W|{_SPAN}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?)",
}
# These match every form of each, and some texts that are none.
_LOOSE_TIME = r"[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?([Zz]|[+-][0-9]{2}:[0-9]{2})"
_LOOSE = _UNQUOTED | {
    "email": ".*@.*",
    "hostname": "[a-zA-Z0-9.-]+",
    "ipv6": "[0-9a-fA-F:.]+",
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:[^ ]*",
    "time": _LOOSE_TIME,
    "date-time": f"{_DATE}[Tt]{_LOOSE_TIME}",
    "duration": "[+-]?P[0-9.,YMWDTHS]+",
}


def text_patterns(name: str, widest: bool = False) -> list[str]:
    """List the patterns that a string of this format must match, where llguidance is not given it."""
    rule, forms = FORMATS[name], _LOOSE if widest else _UNQUOTED
    kinds = [option["format"] for option in rule.get("anyOf", [rule]) if "format" in option]
    whole = [f"^({'|'.join(forms[kind] for kind in kinds)})$"] if kinds else []
    return whole + ([rule["pattern"]] if "pattern" in rule and not (widest and whole) else [])
