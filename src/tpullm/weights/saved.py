"""The format of a tpullm checkpoint: its JSON records, each with a version and a checksum, and its saves."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tpullm.base.arguments import Checks
from tpullm.base.files import RESTORE, is_present, read_bytes, read_json
from tpullm.config import Resume
from tpullm.errors import CheckpointError
from tpullm.weights.arrays import read_arrays

FORMAT, VERSION = "tpullm-checkpoint", 1
POINTER, CONTENTS, EXTRA = "tpullm-checkpoint.json", "tpullm-contents.json", "tpullm-extra.json"
SAVE_PREFIX = "tpullm-save-"
_SAVE = re.compile(SAVE_PREFIX + "[0-9a-f]{12}")
_check = Checks(CheckpointError)


def is_save(name: str) -> bool:
    """Tell whether this names a folder that one call of `save_checkpoint` or an export began."""
    return bool(_SAVE.fullmatch(name))


def latest_save(folder: Path) -> Path:
    """Return the folder with the model's files: a checkpoint's current save, or else `folder` itself."""
    if not is_present(folder / POINTER):
        if not is_present(folder / "config.json") and any(folder.glob(SAVE_PREFIX + "*")):
            raise CheckpointError(
                f"{folder} has no {POINTER}: it was copied in part, or its first save never finished."
            )
        return folder
    name = read_record(folder / POINTER).get("latest")
    if not isinstance(name, str) or not is_save(name) or not is_present(folder / name / CONTENTS):
        raise CheckpointError(
            f"{folder / POINTER} points to {name!r}, which is not a folder there with a {CONTENTS}. "
            "Copy the whole checkpoint again."
        )
    return folder / name


def write_record(path: Path, values: Mapping[str, object]) -> None:
    record = {"format": FORMAT, "version": VERSION, **values}
    path.write_text(json.dumps({**record, "crc32": _checksum(record)}) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if record.get("format") != FORMAT:
        raise CheckpointError(f"{path} has the format {record.get('format')!r}, not {FORMAT!r}.")
    version = record.get("version")
    if type(version) is not int or version != VERSION:
        advice = "Upgrade tpullm." if type(version) is int and version > VERSION else RESTORE
        raise CheckpointError(f"{path} has version {version!r}, and this tpullm reads {VERSION}. {advice}")
    if record.pop("crc32", None) != _checksum(record):
        raise CheckpointError(f"{path} is damaged or was edited: its checksum does not match. {RESTORE}")
    return record


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Refuse a record that another program wrote wrongly, though its checksum is right."""
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} does not follow version {VERSION} of its format: {error!r}") from error


def _checksum(record: Mapping[str, object]) -> int:
    """Sum the values and not the text, so as to survive changes to spacing and line ends."""
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


@dataclass(frozen=True)
class Contents:
    resume: Resume
    files: dict[str, int]
    """The checksum of each small file."""
    weights: dict[str, dict[str, int]]
    """For each Orbax folder, the checksums of its tensors."""

    @classmethod
    def read(cls, folder: Path) -> "Contents":
        path = folder / CONTENTS
        record = read_record(path)
        with interpreting(path):
            numbers = [
                _check.integer(f"{f.name} in {path}", record["resume"][f.name]) for f in fields(Resume)
            ]
            files, weights = dict(record["files"]), {k: dict(v) for k, v in record["weights"].items()}
            outside = [n for n in files if PurePosixPath(n).is_absolute() or ".." in PurePosixPath(n).parts]
            if outside := outside + [name for name in weights if not re.fullmatch(r"weights-\d+", name)]:
                raise ValueError(f"it lists {outside[0]}")
        return cls(Resume(*numbers), files, weights)


def is_saved(folder: Path) -> bool:
    return is_present(folder / CONTENTS)


def check_save(folder: Path) -> Resume:
    """Refuse a save whose small files are not those that were written."""
    contents = Contents.read(folder)
    for name, checksum in contents.files.items():
        if file_checksum(read_bytes(folder / name)) != checksum:
            raise CheckpointError(
                f"{folder / name} is damaged or was edited: its checksum does not match. {RESTORE} "
                "To change a checkpoint's settings, use hf_overrides= or tokenizer=."
            )
    return contents.resume


def file_checksum(data: bytes) -> int:
    """Git may change line ends, and no reader minds."""
    return zlib.crc32(data.replace(b"\r\n", b"\n"))


class SavedWeights:
    """One Orbax folder is in memory at a time. They were written in the order in which models read."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._checksums = folder, Contents.read(folder).weights
        self._shard_of = {name: shard for shard, names in self._checksums.items() for name in names}
        self._in_memory: dict[str, np.ndarray] = {}
        self.names = frozenset(self._shard_of)

    def check(self) -> None:
        for shard, checksums in self._checksums.items():
            read_arrays(self._folder / shard, checksums)

    def read(self, name: str) -> np.ndarray:
        if name not in self._in_memory:
            shard, self._in_memory = self._shard_of[name], {}
            self._in_memory = read_arrays(self._folder / shard, self._checksums[shard])
        return self._in_memory[name]
