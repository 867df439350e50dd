"""Named NumPy arrays in an Orbax folder. Orbax does not check their bytes, so a checksum is kept for each."""

import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tpullm.errors import CheckpointError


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
    return {name: _checksum(array) for name, array in arrays.items()}


def read_arrays(folder: Path, checksums: Mapping[str, int]) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp
    from etils import epath

    wanted = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in checksums}
    advice = "Copy the checkpoint again, or open it again if it was being saved over."
    try:
        # The folder does not get to name the handler, and without a Checkpointer no host waits for others.
        with _plainly_named(folder) as plain:
            restored = ocp.PyTreeCheckpointHandler().restore(
                epath.Path(plain), args=ocp.args.PyTreeRestore(restore_args=wanted)
            )
        wrong = [name for name, checksum in checksums.items() if _checksum(restored[name]) != checksum]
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


def _checksum(array: np.ndarray) -> int:
    start = zlib.crc32(f"{array.dtype.name} {list(array.shape)}".encode())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start)


def _summary(error: Exception) -> str:
    text = str(error.__cause__ or error).split(" [", 1)[0]
    return f"{type(error).__name__}: {text[:400]}"
