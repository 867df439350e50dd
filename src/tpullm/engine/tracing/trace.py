"""A trace and its file: JSON Lines, one record a line. docs/traces.md describes the format."""

import json
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tpullm.base.files import read_text, write_whole
from tpullm.batch.plan import Row
from tpullm.errors import CheckpointError, TraceError

FORMAT = "tpullm-trace"
VERSION = 1
END = {"op": "end"}

Record = dict[str, Any]

_REQUIRED_KEYS = {
    "add": {
        "id",
        "prompt",
        "prompt_token_ids",
        "cache_salt",
        "spans",
        "adapter",
        "scored_from",
        "params",
        "priority",
        "time",
        "metadata",
        "bytes",
    },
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
        record = _parse(line)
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


def _parse(line: str) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _header(path: Path, line: str) -> Record:
    header = _parse(line)
    if header is None or header.get("format") != FORMAT:
        raise TraceError(
            f'{path} is not a tpullm trace: its first line must be JSON with "format": "{FORMAT}"'
        )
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
