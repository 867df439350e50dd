"""Read text files as people's editors and Git clients leave them, and write files atomically."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tpullm.errors import CheckpointError

RESTORE = "Download or copy the file again."
_LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """Return a file's bytes, or its first `limit`. A Git LFS pointer is refused."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except FileNotFoundError:
        cause = "is a link to a file that does not exist" if path.is_symlink() else "is missing"
        raise CheckpointError(f"{path} {cause}. {RESTORE}") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}.") from error
    if data.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}."
        )
    return data


def is_present(path: Path) -> bool:
    """Say whether a file is there. A broken link counts, so that reading it reports the fault."""
    return path.exists() or path.is_symlink()


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 or UTF-16 file, without a byte order mark and with Unix line ends."""
    data = read_bytes(path)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise CheckpointError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, *, missing_ok: bool = False) -> dict[str, Any]:
    if missing_ok and not is_present(path):
        return {}
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path) -> dict[str, Any]:
    """Return the JSON object in `text`, which was read from `path`."""
    if not text or text.isspace():
        raise CheckpointError(f"{path} is empty. {RESTORE}")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Correct it, or download the file again."
        ) from None
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is not readable JSON ({error}). {RESTORE}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} holds a {type(value).__name__}, not a JSON object. {RESTORE}")
    return value


def cache_folder(name: str) -> Path:
    """Make a folder for what can be built again. Raises OSError, or RuntimeError for a user with no home."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches.absolute() / "tpullm" / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever can write here can run code as the user
    tempfile.TemporaryFile(dir=folder).close()
    return folder


def write_whole(path: Path, data: bytes) -> None:
    """Write a file, leaving any old one as it is until the new one is on the disk. Raises OSError."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        with (draft := Path(folder) / "draft").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            target.open("ab").close()  # a rename would ignore that it is read-only
            shutil.copymode(target, draft)
        draft.replace(target)


def parse_object(text: str | bytes) -> dict[str, Any] | None:
    """Return the JSON object that `text` spells, or None if it spells anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
