"""A JSON Lines file, and what each line asks for, as OpenAI's batch format or a data set writes it."""

import difflib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tpullm.base.arguments import bare_name
from tpullm.errors import ConfigError, RequestError
from tpullm.tools.openai_api.fields import CHAT, COMPLETIONS, KEYS, OPENAI_ONLY, OTHER_ENGINES

LONGEST_LINE = 2**26
"""The most characters in a line. Pictures come inside their lines."""
CHUNK_SIZE = 2**16
"""About this many characters are read and checked at a time."""

_ENVELOPE = ("custom_id", "method", "url", "body")
# These are settings or nearly so, but far more often the columns of a data set.
_DATA = ("audio", "modalities", "moderation", "verbosity", "speed", "spot", "tool", "function", "logprob")
# Other engines nest their settings under these keys, which data sets use too.
_NESTS = (
    *("samplingparams", "generationconfig", "generationkwargs", "genkwargs", "inferenceconfig"),
    *("parameters", "params", "options", "settings", "config", "kwargs", "extrabody", "body"),
)


class InputFile:
    def __init__(self, path: Path) -> None:
        """Read the file through once, so that one which cannot be read is refused before anything runs."""
        self.path = path
        if not path.is_file():
            cause = "is not a file, and it must be read again" if path.exists() else "does not exist"
            raise ConfigError(f"the input {path} {cause}")
        self.num_lines = self.last_number = 0
        self._chunk_digests: list[str] = []
        for chunk, digest in self._chunks():
            first = chunk[0][1] if chunk and not self.num_lines else ""
            if first.startswith("[") or first == "{":
                raise ConfigError(
                    f"{path} is one JSON value, and it must have a whole object on each line; "
                    "`jq -c '.[]'` converts a list"
                )
            self._chunk_digests.append(digest)
            self.num_lines += len(chunk)
            self.last_number = chunk[-1][0] if chunk else self.last_number
        self.digest = self._chunk_digests[-1][:16]
        """The digest covers the lines' text and numbers, so saving the file in another encoding keeps it."""

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield the numbered lines that the file had at first, or raise ConfigError before any other."""
        for (chunk, digest), expected in zip(self._chunks(), self._chunk_digests, strict=True):
            if digest != expected:
                raise ConfigError(
                    f"the input {self.path} changed during the run. The results so far answer it as it was: "
                    "restore it to go on from them, or choose another output"
                )
            yield from chunk

    def check_unchanged(self) -> None:
        """Raise ConfigError if the file is not what it was at first."""
        for _ in self.lines():
            pass

    def _chunks(self) -> Iterator[tuple[list[tuple[int, str]], str]]:
        """Yield runs of lines, each with the digest of the file up to its end. The last may be empty."""
        digest, size = hashlib.sha256(), 0
        chunk: list[tuple[int, str]] = []
        for number, text in self._read():
            digest.update(f"{number} {text}\n".encode(errors="surrogatepass"))
            chunk.append((number, text))
            size += len(text)
            if size >= CHUNK_SIZE:
                yield chunk, digest.hexdigest()
                chunk, size = [], 0
        yield chunk, digest.hexdigest()

    def _read(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that are not blank, numbered from 1. One that is too long is cut."""
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
            with self.path.open(encoding=encoding, errors="surrogateescape") as text:
                for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                    rest = line
                    while rest and not rest.endswith("\n"):
                        rest = text.readline(LONGEST_LINE)
                    # Files that were joined have a byte order mark in the middle.
                    if line := line if len(line) > LONGEST_LINE else line.lstrip("\ufeff").strip():
                        yield number, line
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"the input {self.path} cannot be read: {error}") from None


def parse_line(text: str) -> dict[str, Any]:
    if len(text) > LONGEST_LINE:
        raise RequestError(f"it is longer than {LONGEST_LINE:,} characters")
    try:
        value = json.loads(text.encode(), parse_constant=_constant)
    except UnicodeError:
        raise RequestError("it is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise RequestError(f"it is not valid JSON: {error.msg} at column {error.colno}") from None
    except (RecursionError, ValueError) as error:
        raise RequestError(f"it is not readable JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"it is a JSON {type(value).__name__}, and not an object")
    return value


def _constant(name: str) -> float | None:
    """Read NaN as null, since pandas writes it for a gap."""
    return None if name == "NaN" else float(name)


@dataclass(frozen=True)
class Line:
    url: object
    body: object
    columns: dict[str, Any]
    """The keys that are no part of the request. Its result repeats them."""
    is_plain: bool

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "Line":
        """Split a line into its request and its columns, or raise RequestError."""
        if _is_openais(record):
            if str(record.get("method", "POST")).upper() != "POST":
                raise RequestError('its method must be "POST"')
            if isinstance(record["body"], Mapping) and record["body"].get("stream"):
                raise RequestError("a batch cannot stream; leave stream out")
            columns = {key: value for key, value in record.items() if key not in _ENVELOPE}
            return cls(record.get("url"), record["body"], columns, is_plain=False)
        urls = [url for url in (CHAT, COMPLETIONS) if record.get(KEYS[url][0]) is not None]
        if len(urls) != 1:
            raise RequestError('it needs one of "prompt" and "messages", or OpenAI\'s "url" and "body"')
        (url,) = urls
        body = {key: value for key, value in record.items() if key in KEYS[url]}
        columns = {key: value for key, value in record.items() if key not in body and key != "custom_id"}
        return cls(url, body, columns, is_plain=True)

    def check_columns(self) -> None:
        """Refuse a column that was meant as a setting, since it would do nothing."""
        for key, value in self.columns.items():
            if remedy := _remedy_for_column(key, value):
                remedy = remedy if self.is_plain else 'settings belong in "body"'
                raise RequestError(
                    f"its key {key!r:.100} would do nothing: {remedy}. If it is data, give it another name"
                )


def named_model(record: Mapping[str, Any]) -> str | None:
    """Return the model that a line names, if it names one."""
    body = record["body"] if _is_openais(record) else record
    name = body.get("model") if isinstance(body, Mapping) else None
    return name if name and isinstance(name, str) else None


def _is_openais(record: Mapping[str, Any]) -> bool:
    return "body" in record and "prompt" not in record and "messages" not in record


_SETTINGS = {bare_name(name): name for url in (CHAT, COMPLETIONS) for name in KEYS[url][1:]}
_REMEDIES = {bare_name(name): remedy for name, remedy in (OPENAI_ONLY | OTHER_ENGINES).items()} | {
    bare: f"write it as {name!r}" for bare, name in _SETTINGS.items()
}


def _remedy_for_column(key: str, value: object) -> str | None:
    """Say what to do about a column that is a setting or holds some, and nothing for one that is data."""
    if isinstance(value, Mapping) and bare_name(key) in _NESTS:
        nested = next((name for name in value if _remedy_for_name(name[:100])), None)
        return nested and f'move {nested!r:.100} out of it, beside "prompt" or "messages"'
    return None if value in (None, "") else _remedy_for_name(key[:100])


@lru_cache(1024)
def _remedy_for_name(key: str) -> str | None:
    bare = bare_name(key)
    if bare in _DATA:
        return None
    if key in _SETTINGS.values():
        places = [f'"{KEYS[url][0]}"' for url in (CHAT, COMPLETIONS) if key in KEYS[url]]
        return f"it belongs beside {' or '.join(places)}"
    if bare in _REMEDIES:
        return _REMEDIES[bare]
    # A slip keeps the first letter, so `n_tokens` is not `min_tokens`.
    names = [name for name in _REMEDIES if name[0] == bare[:1] and name not in _DATA]
    swapped = [name for name in names if sorted(name) == sorted(bare)]
    slips = swapped or difflib.get_close_matches(bare, names, 1, 0.88)
    return _REMEDIES[slips[0]] if slips else None
