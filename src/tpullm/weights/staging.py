"""Writes into a user's folder so that a kill at any moment spoils nothing that was there."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tpullm.base.arguments import config_check
from tpullm.base.files import is_present
from tpullm.errors import CheckpointError
from tpullm.weights.saved import POINTER, SAVE_PREFIX, is_save, read_record, write_record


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
    """Yield a folder to fill. Its files then move up, config.json last, as nothing opens them without it."""
    with _locked(folder):
        _check_empty(folder, "an export replaces nothing")
        with _staged(folder) as save:
            yield save
            _flush_all(save)
            for path in sorted(save.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)
            _flush(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process, so a kill leaves none behind."""
    import fcntl  # Windows has none, and can still do all but save

    if is_present(folder) and not folder.is_dir():
        raise CheckpointError(f"{folder} exists and is not a folder. Give a new or empty folder.")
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
        raise CheckpointError(
            f"{folder} already holds {names[0]!r}, and {reason}. Give a new or empty folder."
        )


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
