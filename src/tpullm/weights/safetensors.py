"""Reads safetensors weights one tensor at a time."""

import json
import math
import mmap
import warnings
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from tpullm.base.files import RESTORE, is_present, read_bytes
from tpullm.errors import CheckpointError
from tpullm.weights.layout import INDEX, MTP_FILE, SINGLE, no_weights_error, read_index

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES: dict[str, type[np.generic]] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U64": np.uint64,
    "U32": np.uint32,
    "U16": np.uint16,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


@dataclass(frozen=True)
class _Tensor:
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    end: int


class SafetensorsFolder:
    """The tensors of a model folder. Every shard's header and size are checked on opening."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder = Path(folder)
        if is_present(folder / INDEX):
            self._tensors = _either_set(folder) if is_present(folder / SINGLE) else _indexed_tensors(folder)
        elif is_present(folder / SINGLE):
            self._tensors = _read_header(folder / SINGLE)
        else:
            raise no_weights_error(str(folder), [path.name for path in folder.glob("*")])
        if is_present(folder / MTP_FILE):  # no index may name it
            self._tensors = _read_header(folder / MTP_FILE) | self._tensors
        self.names = frozenset(self._tensors)

    def read(self, name: str) -> np.ndarray:
        """Map one tensor into memory, read-only. Dropping it releases the pages."""
        if name not in self._tensors:
            raise CheckpointError(f"The weights in {self._folder} have no tensor named {name!r}.")
        tensor = self._tensors[name]
        if tensor.start == tensor.end:  # A length of zero would map the whole file.
            return np.frombuffer(b"", tensor.dtype).reshape(tensor.shape)
        skip = tensor.start % mmap.ALLOCATIONGRANULARITY
        offset = tensor.start - skip
        try:
            with tensor.path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), tensor.end - offset, access=mmap.ACCESS_READ, offset=offset)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{name!r} cannot be mapped from {tensor.path}: {error}.") from error
        return np.frombuffer(pages, tensor.dtype, offset=skip).reshape(tensor.shape)


def _either_set(folder: Path) -> dict[str, _Tensor]:
    """Saving over an earlier save can leave an index beside the single file. Either may be stale."""
    try:
        indexed = _indexed_tensors(folder)
    except CheckpointError:
        return _read_header(folder / SINGLE)
    try:
        single = _read_header(folder / SINGLE)
    except CheckpointError as error:
        warnings.warn(f"The shards that {INDEX} names are loaded, since {error}", stacklevel=2)
        return indexed
    if any(tensor.path == folder / SINGLE for tensor in indexed.values()):  # it is one of the shards
        return single | indexed
    warnings.warn(
        f"{folder} has two whole sets of weights. {SINGLE} is loaded, as in transformers, and the shards "
        f"that {INDEX} names are not. Delete the set that is stale.",
        stacklevel=2,
    )
    return single


def _indexed_tensors(folder: Path) -> dict[str, _Tensor]:
    index = read_index(folder)
    headers = {shard: _read_header(folder / shard) for shard in sorted(set(index.values()))}
    for name, shard in index.items():
        if name not in headers[shard]:
            raise CheckpointError(
                f"{folder / INDEX} puts {name!r} in {shard}, which does not hold it. "
                "The files may come from different revisions: download them again together."
            )
    return {name: headers[shard][name] for name, shard in index.items()}


def _read_header(path: Path) -> dict[str, _Tensor]:
    opening = read_bytes(path, 64)
    size = path.stat().st_size
    if size < _LENGTH_BYTES:
        raise _cut_off(path, size, _LENGTH_BYTES)
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > _MAX_HEADER_BYTES:
        raise _damaged(path, f"it opens with {opening[:16]!r}, which no safetensors file does")
    data_start = _LENGTH_BYTES + length
    if size < data_start:
        raise _cut_off(path, size, data_start)
    try:
        header = json.loads(read_bytes(path, data_start)[_LENGTH_BYTES:].decode())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(header, dict):
        raise _damaged(path, "it is not a JSON object")
    header.pop("__metadata__", None)
    tensors = {name: _parse_entry(path, name, entry, data_start) for name, entry in header.items()}
    _check_extents(path, tensors, data_start, size)
    return tensors


def _parse_entry(path: Path, name: str, entry: object, data_start: int) -> _Tensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(end)]} if all(
            type(extent) is int and extent >= 0 for extent in shape
        ):
            if code not in _DTYPES:
                raise CheckpointError(
                    f"{path} stores {name!r} as {code}, which tpullm does not read. "
                    f"Use a checkpoint whose types are among {', '.join(_DTYPES)}."
                )
            dtype = np.dtype(_DTYPES[code])
            if end - start != math.prod(shape) * dtype.itemsize:
                raise _damaged(path, f"{name!r} has {end - start} bytes, which does not fit {code} {shape}")
            return _Tensor(path, dtype, tuple(shape), data_start + start, data_start + end)
    raise _damaged(path, f"{name!r} lacks a valid dtype, shape or data_offsets")


def _check_extents(path: Path, tensors: dict[str, _Tensor], data_start: int, size: int) -> None:
    """The format has tensors fill the rest of the file, without gaps or overlaps."""
    position = data_start
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start != position:
            raise _damaged(path, f"{name!r} starts at byte {tensor.start}, not {position}")
        position = tensor.end
    if size < position:
        raise _cut_off(path, size, position)
    if size > position:
        raise _damaged(path, f"it describes {position:,} bytes and the file has {size:,}")


def _cut_off(path: Path, size: int, needed: int) -> CheckpointError:
    return CheckpointError(f"{path} is cut off: it has {size:,} bytes of at least {needed:,}. {RESTORE}")


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} has a damaged header: {cause}. {RESTORE}")
