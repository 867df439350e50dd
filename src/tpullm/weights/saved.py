"""Reads one save of a tpullm checkpoint."""

import re
import zlib
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath

import numpy as np

from tpullm.base.arguments import Checks
from tpullm.base.files import RESTORE, is_present, read_bytes
from tpullm.config import Resume
from tpullm.errors import CheckpointError
from tpullm.weights.arrays import read_arrays
from tpullm.weights.records import CONTENTS, interpreting, read_record

_check = Checks(CheckpointError)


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
        self._places = {name: shard for shard, names in self._checksums.items() for name in names}
        self._held: dict[str, np.ndarray] = {}
        self.names = frozenset(self._places)

    def check(self) -> None:
        for shard, checksums in self._checksums.items():
            read_arrays(self._folder / shard, checksums)

    def read(self, name: str) -> np.ndarray:
        if name not in self._held:
            shard, self._held = self._places[name], {}
            self._held = read_arrays(self._folder / shard, self._checksums[shard])
        return self._held[name]
