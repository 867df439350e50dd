"""Digests of what a model's folder holds. They stay the same when it is moved, copied or sharded anew."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from tpullm.base.files import read_bytes
from tpullm.errors import CheckpointError
from tpullm.weights.layout import SMALL_FILES, TOKENIZER_FILES, files_among, files_in, is_replaced
from tpullm.weights.safetensors import SafetensorsFolder
from tpullm.weights.saved import Contents, is_saved

_NUM_THREADS = 8  # Each maps one tensor at a time.


def model_fingerprint(folder: Path, with_weights: bool) -> dict[str, str]:
    """Return a digest of each part that decides the model's answers. The tokenizer's covers its templates."""
    names = [name for name in _small_files(folder) if not is_replaced(folder, name)]
    tokenizer_files = files_among(names, TOKENIZER_FILES)
    return {
        "weights": _weights_digest(folder) if with_weights else "dummy",
        "config": _files_digest(folder, set(names).difference(tokenizer_files)),
        "tokenizer": _files_digest(folder, tokenizer_files),
    }


def hub_commit(folder: Path) -> str | None:
    """Return the commit of a folder in the Hub's cache."""
    return folder.name if folder.parent.name == "snapshots" else None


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
