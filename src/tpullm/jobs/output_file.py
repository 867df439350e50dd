"""The results, a line each. Every line names its input, so the file is its own record of progress."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

from tpullm.errors import ConfigError
from tpullm.jobs.input_file import InputFile

VERSION = 1


class OutputFile:
    """Opening one changes nothing in it, except to drop a last line that a crash cut short."""

    def __init__(self, path: Path, source: InputFile, settings: str) -> None:
        """`settings` is a digest of whatever else decides the results."""
        self.path, self._source = path, source
        self._stamp = {"version": VERSION, "input": source.digest, "settings": settings}
        self._done = bytearray(1 + source.last_number // 8)
        self.num_done = self.num_failed = 0
        try:
            self._file: BinaryIO = path.open("ab")
        except OSError as error:
            raise ConfigError(f"the output {path} cannot be written: {error.strerror}") from None
        try:
            if path.is_file():  # and not a pipe or a terminal
                self._lock()
                self._resume()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._file.close()
        except OSError:  # `write` has already said so
            return

    def has(self, number: int) -> bool:
        return bool(self._done[number // 8] >> number % 8 & 1)

    def write(self, number: int, record: Mapping[str, Any]) -> None:
        whole = {"id": self.id_of(number), **record, "tpullm": {"line": number, **self._stamp}}
        try:
            self._file.write(json.dumps(whole).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise ConfigError(
                f"{self.path} cannot be written: {error.strerror}. The same command goes on from here"
            ) from None
        self._count(number, record)

    def id_of(self, number: int | str) -> str:
        return f"batch_req_{self._source.digest}_{number}"

    def _count(self, number: int, record: Mapping[str, Any]) -> None:
        self.num_done += not self.has(number)
        self.num_failed += record.get("error") is not None
        self._done[number // 8] |= 1 << number % 8

    def _lock(self) -> None:
        try:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another run is writing {self.path}; wait for it, or choose another output"
            ) from None
        except (ImportError, OSError):  # Windows and some network file systems have no such locks
            return

    def _resume(self) -> None:
        opening, size, line = json.dumps({"id": self.id_of("")})[:-2].encode(), 0, b"\n"
        with self.path.open("rb") as file:
            for place, line in enumerate(file, 1):
                record, start = _parsed(line), line.rstrip(b"\0")[: len(opening)]  # a power cut leaves zeros
                if (
                    record is None
                    and not line.endswith(b"\n")
                    and opening.startswith(start)
                    and (start or size)
                ):
                    self._file.truncate(size)
                    return
                if line.strip():
                    self._count(self._line_of(record, place), record or {})
                size += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _line_of(self, record: dict[str, Any] | None, place: int) -> int:
        stamp = record and record.get("tpullm")
        if not isinstance(stamp, dict):
            cause = f"its line {place} is not a result of tpullm's"
        elif stamp.get("version") != VERSION:
            cause = f"its results are of version {stamp.get('version')!r}, and this tpullm writes {VERSION}"
        elif stamp.get("input") != self._stamp["input"]:
            cause = f"it has the results of another input, or of {self._source.path} before that was changed"
        elif stamp.get("settings") != self._stamp["settings"]:
            cause = "its results are of another model, precision, seed or sampling flag"
        elif type(number := stamp.get("line")) is not int or not 0 < number <= self._source.last_number:
            cause = f"its line {place} answers no line of the input"
        else:
            return number
        raise ConfigError(
            f"{self.path} was left as it is, because {cause}. Remove it, or choose another output"
        )


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
