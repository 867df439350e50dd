"""A trace and its file: JSON Lines, one record a line. docs/traces.md describes the format."""

import itertools
import json
import os
import warnings
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tpullm.base.files import parse_object, read_text, write_whole
from tpullm.batch.plan import Row
from tpullm.errors import CheckpointError, ConfigError, TraceError

FORMAT = "tpullm-trace"
VERSION = 1
END = {"op": "end"}

Record = dict[str, Any]

_REQUIRED_KEYS = {
    "add": {"id", "prompt", "prompt_token_ids", "cache_salt", "spans", "adapter", "scored_from", "params"}
    | {"priority", "time", "metadata", "bytes"},
    "abort": {"ids"},
    "reset_prefix_cache": set(),
    "update_weights": {"version"},
    "plan": {"step", "time", "rows", "choices"},
    "result": {"time", "token_ids", "errors", "corrupt", "scored_ids", "logprobs", "ranks", "bytes"},
    "commit": {"drafts", "finished"},
    "rebuild": set(),
    "end": set(),
}


@dataclass(frozen=True, repr=False)
class Trace:
    """An engine's commands and its executor's results, in order."""

    header: Record
    records: Sequence[Record]
    cut_off: bool = False
    """Whether the file lacked its last line, as after a crash."""
    _source: Path | None = field(default=None, compare=False)

    @property
    def num_steps(self) -> int:
        return len({record["step"] for record in self.records if record["op"] == "plan"})

    def __repr__(self) -> str:
        requests = sum(record["op"] == "add" for record in self.records)
        return f"Trace(requests={requests}, steps={self.num_steps}{', cut off' if self.cut_off else ''})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace. A file that is already there stays whole until the new one is."""
        target = Path(path).expanduser()
        if self._source and os.path.realpath(target) == os.path.realpath(self._source):
            raise TraceError(f"{target} is the file that this trace comes from; give the copy another name")
        write_whole(target, encode([self.header, *self.records, END]))


def encode(records: Iterable[Record]) -> bytes:
    lines = (json.dumps(record, separators=(",", ":"), allow_nan=False) + "\n" for record in records)
    return "".join(lines).encode()


def row_entry(row: Row) -> list[object]:
    """Describe a row. A checksum stands for the row's tokens and blocks, which would fill the file."""
    content = np.concatenate([row.token_ids, *(t.array for t in row.tables), row.state or ()]).astype("<i4")
    steps = [row.num_steps] if row.num_steps > 1 else []
    checksum = zlib.crc32(content.tobytes())
    return [row.request_id, row.sample_index, row.start, row.num_tokens, checksum, *steps]


def is_trace(path: Path) -> bool:
    """Return whether a file begins as a trace does, of whatever version."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1024)
    first_line = start.decode(json.detect_encoding(start), "replace").lstrip().partition("\n")[0]
    return first_line.startswith("{") and f'"{FORMAT}"' in first_line


def load_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a saved trace. One that a crash cut off opens up to its last whole step."""
    path = Path(path).expanduser()
    try:
        text = read_text(path).partition("\0")[0]  # a full disk or a power cut can leave a hole of zeros
    except CheckpointError as error:
        raise TraceError(f"{path} cannot be read as a tpullm trace: {error}") from None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    header = _header(path, lines[0][1] if lines else "")
    records: list[Record] = []
    for number, line in lines[1:]:
        record = parse_object(line)
        if record is None and number == lines[-1][0]:
            break
        if record is None or not isinstance(op := record.get("op"), str) or op not in _REQUIRED_KEYS:
            raise TraceError(f"{path}, line {number}: this is not a record of a tpullm trace: {line[:60]!r}")
        if missing := _REQUIRED_KEYS[op] - record.keys():
            raise TraceError(f"{path}, line {number}: this {op!r} record lacks {sorted(missing)}")
        if records and records[-1]["op"] == "end":
            raise TraceError(f"{path}, line {number}: the trace has already ended")
        records.append(record)
    if records and records[-1]["op"] == "end":
        return Trace(header, tuple(records[:-1]), _source=path.absolute())
    return Trace(header, tuple(_whole_steps(records)), cut_off=True, _source=path.absolute())


def _header(path: Path, line: str) -> Record:
    header = parse_object(line)
    if header is None or header.get("format") != FORMAT:
        raise TraceError(f'{path} is not a tpullm trace: line 1 must be JSON with "format": "{FORMAT}"')
    if header.get("version") != VERSION:
        raise TraceError(
            f"{path} is a trace of version {header.get('version')!r}, and this tpullm reads version "
            f"{VERSION}; upgrade tpullm"
        )
    if missing := {"limits", "vocabulary", "shape", "resume", "options", "special_token_ids"} - header.keys():
        raise TraceError(f"{path}, line 1: the header lacks {sorted(missing)}")
    return header


def _whole_steps(records: list[Record]) -> list[Record]:
    """Drop the last step, unless each replica that had rows in it came to an end."""
    plans = [index for index, record in enumerate(records) if record["op"] == "plan"]
    last = [index for index in plans if records[index]["step"] == records[plans[-1]]["step"]]
    if not last:
        return records
    num_ended = sum(record["op"] in ("commit", "rebuild") for record in records[last[0] :])
    return records if num_ended >= sum(bool(records[index]["rows"]) for index in last) else records[: last[0]]


def checked_path(record: str | os.PathLike[str]) -> Path:
    """Resolve `record`, and refuse a path where the trace would cost anyone a file."""
    path = Path(os.path.realpath(os.path.expanduser(record)))
    try:
        if path.exists() and not _is_empty(path) and not is_trace(path):
            raise ConfigError(f"record={str(record)!r} exists and is not a tpullm trace; give another name")
        if not path.parent.is_dir():
            raise ConfigError(f"record={str(record)!r} cannot be written: there is no folder {path.parent}")
    except OSError as error:
        raise ConfigError(f"record={str(record)!r} cannot be written: {error.strerror}") from None
    return path


class LiveFile:
    """The file of `record=path`, which follows a trace as it grows and never gets in the engine's way.

    It always holds a beginning of the trace. It stays open, so a later engine may take its name.
    """

    def __init__(self, path: Path, header: Record, records: Sequence[Record]) -> None:
        self.path, self._header, self._records = path, header, records
        self._warned = False
        self._written = (0, 0)
        """How many whole lines the file has, and their bytes."""
        try:
            self._open()
        except OSError as error:
            raise ConfigError(f"record={str(path)!r} cannot be written: {error.strerror}") from None
        self.catch_up()

    def catch_up(self, ending: Sequence[Record] = ()) -> None:
        if self._file.closed:  # as it is once Python is exiting
            return
        try:
            self._write(ending)
        except (OSError, ConfigError) as error:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"The trace cannot be written to {self.path} ({error}). The engine goes on, engine.trace "
                    "stays whole, and the file catches up when it can.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def close(self, ending: Sequence[Record] = ()) -> None:
        self.catch_up(ending)
        self._file.close()

    def _open(self) -> None:
        path = checked_path(self.path)
        if path.exists() and not _is_empty(path):
            names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
            path.rename(next(name for name in names if not os.path.lexists(name)))
        self._file = path.open("wb", buffering=0)

    def _write(self, ending: Sequence[Record]) -> None:
        if not os.fstat(self._file.fileno()).st_nlink:  # someone deleted it, perhaps to make room
            deleted = self._file
            self._open()
            deleted.close()
        if os.fstat(self._file.fileno()).st_size < self._written[1]:
            self._written = (0, 0)
        # A line at a time, so that an attempt on a disk that is still full costs one line, not the backlog.
        count, offset = self._written
        backlog = map(self._records.__getitem__, range(max(0, count - 1), len(self._records)))
        self._file.seek(offset)
        for record in itertools.chain([] if count else [self._header], backlog, ending):
            line = encode([record])
            while line:
                line = line[self._file.write(line) :]
            count += 1
            self._written = (count, self._file.tell())


def _is_empty(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size
