"""A checkpoint's tensors that the model does not run, such as an MTP head's. A save must still hold them."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from tpullm.errors import CheckpointError
from tpullm.training.given import GivenTensors, is_float
from tpullm.weights.records import is_save, latest_save
from tpullm.weights.tensors import open_weights


class UnusedTensors:
    """They stay on disk, except for those that `update_weights` has replaced, which are held on the host."""

    def __init__(self, folder: Path | None) -> None:
        # A save is removed when its checkpoint is saved over, and the next one holds the same unused tensors.
        self._folders = [] if not folder else [folder, folder.parent] if is_save(folder.name) else [folder]
        self._replaced: dict[str, np.ndarray] = {}

    def reader(self, names: Collection[str]) -> Callable[[str], np.ndarray]:
        """Return a function that gives the current value of each of these."""
        on_disk = sorted(set(names) - self._replaced.keys())
        if not on_disk:
            return self._replaced.__getitem__
        read = self._disk_reader(on_disk)
        return lambda name: self._replaced[name] if name in self._replaced else read(name)

    def conform(self, given: GivenTensors, names: Collection[str]) -> dict[str, np.ndarray]:
        """Return a copy, for `install`, of each of these that is given and that the model has not taken."""
        untaken = given.untaken
        spellings = {name: found for name in names if (found := given.find(name)) and found in untaken}
        read, copies = self.reader(spellings), {}
        for name, spelling in sorted(spellings.items()):
            old = read(name)
            value, dtype = given.take(spelling, old.shape)
            if dtype != old.dtype.name and not (is_float(dtype) and is_float(old.dtype.name)):
                raise CheckpointError(f"{spelling!r} holds {dtype}, and the checkpoint's holds {old.dtype}")
            with np.errstate(over="ignore"):
                copies[name] = np.array(value, old.dtype, order="C")
            # Gemma 4's towers store infinite bounds.
            if not (np.isfinite(copies[name]) | (copies[name] == old)).all():
                raise CheckpointError(
                    f"{spelling!r} holds NaN, an infinity or a number too large for {old.dtype}"
                )
        return copies

    def install(self, copies: Mapping[str, np.ndarray]) -> None:
        self._replaced.update(copies)

    def saved_to(self, folder: Path) -> None:
        """Note one more folder that holds them, in case the first does not last."""
        self._folders = [*(other for other in self._folders if other != folder), folder]

    def _disk_reader(self, names: list[str]) -> Callable[[str], np.ndarray]:
        for folder in self._folders:
            try:
                weights = open_weights(latest_save(folder))
            except CheckpointError:
                continue
            if weights.names >= set(names):
                return weights.read
        raise CheckpointError(
            f"{len(names)} tensors that tpullm does not run, such as {names[0]!r}, have to be read from "
            f"{self._folders[0]}, which no longer has them. Put that folder back, and try again."
        )
