"""A trainer's state on the disk. It is a checkpoint that has an `extra` and no model."""

import os
from dataclasses import asdict
from typing import Any, NamedTuple

from tpullm.base.files import is_present
from tpullm.config import Resume
from tpullm.errors import CheckpointError
from tpullm.training.weights import Tree
from tpullm.weights import saved
from tpullm.weights.extra import Extra, fit, read_extra

FORMAT, VERSION = "tpullm-trainer", 1
Path = str | os.PathLike[str]


class State(NamedTuple):
    weights: Tree
    optimizer: Any
    gradient: Tree | None
    """What has added up since the last step."""
    num_steps: int


def write_state(path: Path, state: State, resume: Resume) -> None:
    folder = saved.local_path(path)
    extra = Extra.of({"format": FORMAT, "version": VERSION, **state._asdict()})
    with saved.new_save(folder) as save:
        if is_present(folder / saved.POINTER) and is_present(saved.latest_save(folder) / "config.json"):
            raise CheckpointError(
                f"{folder} holds a model, which a trainer's state would replace. Give another folder."
            )
        extra.write(save)
        saved.write_record(save / saved.CONTENTS, {"resume": asdict(resume), "files": {}, "weights": {}})


def read_state(path: Path, like: State) -> tuple[State, Resume]:
    """Return a state in the classes and places of `like`."""
    folder, stored = saved.local_path(path), read_extra(path, None)
    if (
        not isinstance(stored, dict)
        or stored.keys() != {"format", "version", *State._fields}
        or stored["format"] != FORMAT
    ):
        raise CheckpointError(f"{folder} is not a folder that save_state wrote.")
    if stored["version"] != VERSION:
        raise CheckpointError(
            f"{folder} has version {stored['version']!r}, and this tpullm reads {VERSION}. Upgrade tpullm."
        )
    like = like._replace(gradient=None if stored["gradient"] is None else like.weights)
    try:
        state = State._make(fit(name, stored[name], part) for name, part in like._asdict().items())
    except CheckpointError as error:
        raise CheckpointError(
            f"{folder} was saved by a trainer with another model, adapter or optimizer. "
            f"With this one's state as `like`, {error}"
        ) from None
    return state, saved.check_save(saved.latest_save(folder))
