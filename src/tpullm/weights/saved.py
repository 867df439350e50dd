"""A tpullm checkpoint on the disk: its saves, their records and arrays, and how a new save is made."""

import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tpullm.base.arguments import Checks, config_check
from tpullm.base.files import RESTORE, is_present, read_bytes, read_json
from tpullm.config import Resume
from tpullm.errors import CheckpointError
from tpullm.weights.layout import ADAPTER_CONFIG

FORMAT, VERSION = "tpullm-checkpoint", 1
POINTER, CONTENTS, EXTRA = "tpullm-checkpoint.json", "tpullm-contents.json", "tpullm-extra.json"
SAVE_PREFIX = "tpullm-save-"
_SAVE = re.compile(SAVE_PREFIX + "[0-9a-f]{12}")
_USE_EMPTY = "Give a new or empty folder."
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
    path.write_text(json.dumps({**record, "crc32": _record_checksum(record)}) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if record.get("format") != FORMAT:
        raise CheckpointError(f"{path} has the format {record.get('format')!r}, not {FORMAT!r}.")
    version = record.get("version")
    if type(version) is not int or version != VERSION:
        advice = "Upgrade tpullm." if type(version) is int and version > VERSION else RESTORE
        raise CheckpointError(f"{path} has version {version!r}, and this tpullm reads {VERSION}. {advice}")
    if record.pop("crc32", None) != _record_checksum(record):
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


def _record_checksum(record: Mapping[str, object]) -> int:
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
            keys = [field.name for field in fields(Resume)]
            numbers = [_check.integer(f"{key} in {path}", record["resume"][key]) for key in keys]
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


# Named arrays in an Orbax folder. Orbax does not check their bytes, so a checksum is kept for each.


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Write the arrays, and return the checksums that `read_arrays` takes."""
    import orbax.checkpoint as ocp

    # Weights hardly compress, and trying takes most of the time.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False)
    with _plainly_named(folder) as plain, ocp.Checkpointer(handler) as checkpointer:
        try:
            checkpointer.save(plain, dict(arrays))
        except ValueError as error:  # which is how TensorStore reports a full disk
            raise OSError(_summary(error)) from error
    return {name: _array_checksum(array) for name, array in arrays.items()}


def read_arrays(folder: Path, checksums: Mapping[str, int]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp
    from etils import epath

    as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in checksums}
    wanted = ocp.args.PyTreeRestore(restore_args=as_numpy)
    advice = "Copy the checkpoint again, or open it again if it was being saved over."
    try:
        # The folder does not get to name the handler, and without a Checkpointer no host waits for others.
        with _plainly_named(folder) as plain:
            restored = ocp.PyTreeCheckpointHandler().restore(epath.Path(plain), args=wanted)
        wrong = [name for name in checksums if _array_checksum(restored[name]) != checksums[name]]
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, and Exception itself
        raise CheckpointError(f"{folder} is missing or damaged ({_summary(error)}). {advice}") from error
    if wrong:
        raise CheckpointError(f"{folder} is damaged: the checksum of {wrong[0]!r} does not match. {advice}")
    return {name: restored[name] for name in checksums}


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax takes a path for a glob, and TensorStore for a key, so an unusual one is reached by a link."""
    if re.search(r"[][*?\\\ud800-\udfff]|\.__lock", folder.absolute().as_posix()):
        with tempfile.TemporaryDirectory() as links:
            (parent := Path(links) / "save").symlink_to(folder.absolute().parent)
            yield parent / folder.name
    else:
        yield folder


def _array_checksum(array: np.ndarray) -> int:
    start = zlib.crc32(f"{array.dtype.name} {list(array.shape)}".encode())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start)


def _summary(error: Exception) -> str:
    text = str(error.__cause__ or error).split(" [", 1)[0]
    return f"{type(error).__name__}: {text[:400]}"


# Writing into a user's folder, so that a kill at any moment spoils nothing that was there


def local_path(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, (str, os.PathLike)) else None
    if not isinstance(name, str) or not name.strip() or "\0" in name or "://" in name or name[:4] == "gs:/":
        raise config_check.refuse("path", path, "a folder on a local or mounted file system")
    return Path(os.path.abspath(os.path.expanduser(name)))


@contextmanager
def new_save(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill. Replacing one small file then makes it the checkpoint's current save."""
    with _locked(folder):
        if not is_present(folder / POINTER):
            _check_empty(folder, "is not a tpullm checkpoint")
        with _staged(folder) as save:
            yield save
            write_record(save / POINTER, {"latest": save.name})
            _flush_all(save)
            os.replace(save / POINTER, folder / POINTER)
            _flush(folder)


@contextmanager
def new_export(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill. Its files then move up, the config last, as nothing opens them without it."""
    with _locked(folder):
        _check_empty(folder, "an export replaces nothing")
        with _staged(folder) as save:
            yield save
            _flush_all(save)
            for path in sorted(save.iterdir(), key=lambda path: path.name in ("config.json", ADAPTER_CONFIG)):
                path.rename(folder / path.name)
            _flush(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process, so a kill leaves none behind."""
    import fcntl  # Windows has none, and can still do all but save

    if is_present(folder) and not folder.is_dir():
        raise CheckpointError(f"{folder} exists and is not a folder. {_USE_EMPTY}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _opened(folder) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(f"Another engine is saving to {folder}. Give each its own.") from None
            except OSError:  # some network file systems cannot lock a folder
                pass
            yield
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be written: {error.strerror or error}.") from error


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    _remove_stale(folder)  # first, since what a killed save left may be filling the disk
    save = folder / f"{SAVE_PREFIX}{uuid.uuid4().hex[:12]}"
    try:
        save.mkdir()
        yield save
    finally:
        _remove_stale(folder)


def _remove_stale(folder: Path) -> None:
    """The pointer is read from the disk, so this is right wherever an interrupt came."""
    latest = read_record(folder / POINTER).get("latest") if is_present(folder / POINTER) else None
    for path in folder.iterdir():
        if is_save(path.name) and path.name != latest:
            shutil.rmtree(path, ignore_errors=True)


def _check_empty(folder: Path, reason: str) -> None:
    if names := sorted(p.name for p in folder.iterdir() if not is_save(p.name) and p.name != "lost+found"):
        raise CheckpointError(f"{folder} already holds {names[0]!r}, and {reason}. {_USE_EMPTY}")


def _flush_all(save: Path) -> None:
    """After a power cut, the pointer must not be on the disk without what it points to."""
    for path in (*save.rglob("*"), save, save.parent):
        _flush(path)


def _flush(path: Path) -> None:
    # Not every file system can flush a folder.
    with _opened(path) as descriptor, suppress(*([OSError] if path.is_dir() else [])):
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
