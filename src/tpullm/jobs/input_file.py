"""A JSON Lines file, read a line at a time."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpullm.errors import ConfigError, RequestError

LONGEST_LINE = 2**26
"""In characters. Pictures come inside their lines."""


class InputFile:
    def __init__(self, path: Path) -> None:
        """It is read through once, so that one which cannot be read is refused before anything runs."""
        self.path = path
        if not path.is_file():
            cause = "is not a file, and it must be read twice" if path.exists() else "does not exist"
            raise ConfigError(f"the input {path} {cause}")
        digest, self.num_lines, self.last_number = hashlib.sha256(), 0, 0
        for self.last_number, text in self.lines():  # noqa: B020
            if not self.num_lines and (text.startswith("[") or text == "{"):
                raise ConfigError(
                    f"{path} is one JSON value, and it must have a whole object on each line; "
                    "`jq -c '.[]'` converts a list"
                )
            digest.update(f"{self.last_number} {text}\n".encode(errors="surrogatepass"))
            self.num_lines += 1
        self.digest = digest.hexdigest()[:16]
        """Of its lines' text and numbers, so saving it in another encoding does not change it."""

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, numbered from 1. One that is too long is cut."""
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
    """pandas writes NaN for a gap."""
    return None if name == "NaN" else float(name)
