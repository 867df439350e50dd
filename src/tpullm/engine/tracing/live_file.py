"""The file of `record=path`, which follows a trace as it grows and never gets in the engine's way."""

import itertools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

from tpullm.engine.tracing.trace import Record, encode, is_trace
from tpullm.errors import ConfigError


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
    """The file always holds a beginning of the trace. It stays open, so a later engine may take its name."""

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
