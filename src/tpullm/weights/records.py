"""The JSON files of a tpullm checkpoint. Each names its format and version, and carries a checksum."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tpullm.base.files import RESTORE, is_present, read_json
from tpullm.errors import CheckpointError

FORMAT, VERSION = "tpullm-checkpoint", 1
POINTER, CONTENTS, EXTRA = "tpullm-checkpoint.json", "tpullm-contents.json", "tpullm-extra.json"
SAVE_PREFIX = "tpullm-save-"
_SAVE = re.compile(SAVE_PREFIX + "[0-9a-f]{12}")


def is_save(name: str) -> bool:
    """Whether this is the name of a folder that one call of `save_checkpoint` or an export began."""
    return bool(_SAVE.fullmatch(name))


def latest_save(folder: Path) -> Path:
    """The folder with the model's files: a checkpoint's current save, or else `folder` itself."""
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


def write_record(path: Path, fields: Mapping[str, object]) -> None:
    record = {"format": FORMAT, "version": VERSION, **fields}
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
    """For a record whose checksum is right, and that another program nonetheless wrote wrongly."""
    try:
        yield
    except CheckpointError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} does not follow version {VERSION} of its format: {error!r}") from error


def _checksum(record: Mapping[str, object]) -> int:
    """Of the values, so that it survives an editor's or Git's changes to spacing and line ends."""
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
