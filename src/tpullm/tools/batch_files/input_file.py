"""A JSON Lines file, read a line at a time."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpullm.errors import ConfigError, RequestError

LONGEST_LINE = 2**26
"""The most characters in a line. Pictures come inside their lines."""
CHUNK_SIZE = 2**16
"""About this many characters are read and checked at a time."""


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
