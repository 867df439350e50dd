"""The results, a line each. Each names its input and its model, so the file records its own progress.

A model is named by digests of its folder, which stay the same when that is moved, copied or sharded anew.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from tpullm.base.files import parse_object, read_bytes
from tpullm.errors import CheckpointError, ConfigError
from tpullm.tools.batch_files.input_file import InputFile
from tpullm.tools.flags import flag
from tpullm.weights.layout import SMALL_FILES, TOKENIZER_FILES, files_among, files_in, is_replaced
from tpullm.weights.safetensors import SafetensorsFolder
from tpullm.weights.saved import Contents, is_saved

VERSION = 2
_MODEL_PARTS = {
    "weights": "other weights",
    "config": "another config.json or generation_config.json",
    "tokenizer": "another tokenizer or chat template",
}

_NUM_THREADS = 8  # Each maps one tensor at a time.


@dataclass(frozen=True)
class Provenance:
    """What decides the results, besides the input."""

    model: Mapping[str, str]
    """The model's fingerprint."""
    commit: str | None
    settings: Mapping[str, object]
    """The flags that change results, by the names of their options."""
    version_1_settings: str
    """A result of version 1 has only this digest of the model's name and some flags."""

    def difference(self, stamp: Mapping[str, Any]) -> str | None:
        """Say how a result with this stamp was made otherwise, if it was."""
        match stamp:
            case {"version": 1, "settings": digest}:
                if digest == self.version_1_settings:
                    return None
                return "its results are of another model, precision, seed or sampling flag"
            case {"model": dict(model), "settings": dict(settings)}:
                return self._other_model(model, stamp.get("commit")) or self._other_settings(settings)
        return "a result does not say which model and settings it is of"

    def _other_model(self, model: Mapping[str, object], commit: object) -> str | None:
        parts = [words for part, words in _MODEL_PARTS.items() if model.get(part) != self.model[part]]
        if not parts:
            return None
        remedy = f" (--revision {commit} loads that model from the hub)" if commit else ""
        return f"its results are of a model with {' and '.join(parts)}{remedy}"

    def _other_settings(self, settings: Mapping[str, object]) -> str | None:
        for name in sorted({*settings, *self.settings}):
            if settings.get(name) != self.settings.get(name):
                then = f"with {flag(name)} {settings[name]}" if name in settings else f"without {flag(name)}"
                return f"its results were made {then}"
        return None


class OutputFile:
    """An output that is open for appending. Opening it drops only a last line that a crash cut short."""

    def __init__(self, path: Path, source: InputFile, provenance: Provenance) -> None:
        self.path, self._source, self._provenance = path, source, provenance
        self._stamp = {
            "version": VERSION,
            "input": source.digest,
            "settings": provenance.settings,
            "model": provenance.model,
            "commit": provenance.commit,
        }
        self._done = bytearray(1 + source.last_number // 8)
        self.num_done = self.num_failed = 0
        self.has_version_1 = False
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
        with suppress(OSError):  # `write` has already reported it.
            self._file.close()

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
            raise ConfigError(f"another run is writing {self.path}; wait, or choose another output") from None
        except (ImportError, OSError):  # Windows and some network file systems have no such locks
            return

    def _resume(self) -> None:
        opening = json.dumps({"id": self.id_of("")}).removesuffix('"}').encode()  # Every result begins so.
        size, line = 0, b"\n"
        with self.path.open("rb") as file:
            for index, line in enumerate(file, 1):
                record = parse_object(line)
                start = line.rstrip(b"\0")[: len(opening)]  # A power cut leaves zeros.
                is_cut_short = record is None and not line.endswith(b"\n")
                if is_cut_short and opening.startswith(start) and (start or size):
                    self._file.truncate(size)
                    return
                if line.strip():
                    self._count(self._line_of(record, index), record or {})
                size += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _line_of(self, record: dict[str, Any] | None, index: int) -> int:
        stamp = record and record.get("tpullm")
        if not isinstance(stamp, dict):
            cause = f"its line {index} is not a result of tpullm's"
        elif stamp.get("version") not in (1, VERSION):
            cause = f"its results are of version {stamp.get('version')!r}, and this tpullm writes {VERSION}"
        elif stamp.get("input") != self._stamp["input"]:
            cause = f"it has the results of another input, or of {self._source.path} before that was changed"
        elif difference := self._provenance.difference(stamp):
            cause = difference
        elif type(number := stamp.get("line")) is not int or not 0 < number <= self._source.last_number:
            cause = f"its line {index} answers no line of the input"
        else:
            self.has_version_1 |= stamp["version"] == 1
            return number
        raise ConfigError(f"{self.path} was left as it is, because {cause}. Choose another output")


def model_fingerprint(folder: Path, with_weights: bool) -> dict[str, str]:
    """Return a digest of each part that decides the model's answers. The tokenizer's covers its templates."""
    names = [name for name in _small_files(folder) if not is_replaced(folder, name)]
    tokenizer_files = files_among(names, TOKENIZER_FILES)
    return {
        "weights": _weights_digest(folder) if with_weights else "dummy",
        "config": _files_digest(folder, set(names).difference(tokenizer_files)),
        "tokenizer": _files_digest(folder, tokenizer_files),
    }


@contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """Refuse a model that is saved over during this block, since what was read may be of either save."""
    before = _modification_times(folder)
    yield
    if _modification_times(folder) != before:
        raise CheckpointError(f"{folder} changed while it was being loaded; run the command again")


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _small_files(folder: Path) -> list[str]:
    return files_among(files_in(folder), SMALL_FILES)


def _modification_times(folder: Path) -> dict[Path, int]:
    paths = [*folder.glob("*.safetensors"), *(folder / name for name in _small_files(folder))]
    return {path: path.stat().st_mtime_ns for path in paths if path.exists()}


def _files_digest(folder: Path, names: Iterable[str]) -> str:
    # Git may change line ends, and no reader minds.
    contents = ((name, read_bytes(folder / name).replace(b"\r\n", b"\n")) for name in sorted(names))
    return digest_of([(name, hashlib.sha256(data).hexdigest()) for name, data in contents])


def _weights_digest(folder: Path) -> str:
    if is_saved(folder):  # It lists its tensors' checksums, and loading verifies them.
        shards = Contents.read(folder).weights.values()
        return digest_of(sorted(item for checksums in shards for item in checksums.items()))
    weights = SafetensorsFolder(folder)
    with ThreadPoolExecutor(_NUM_THREADS) as threads:
        return digest_of(list(threads.map(partial(_tensor_digest, weights), sorted(weights.names))))


def _tensor_digest(weights: SafetensorsFolder, name: str) -> str:
    tensor = weights.read(name)
    content = hashlib.sha256(tensor.reshape(-1).view(np.uint8).data).hexdigest()
    return f"{name} {tensor.dtype.name} {tensor.shape} {content}"
