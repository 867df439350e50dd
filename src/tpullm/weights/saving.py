"""Writes a model's tensors as a tpullm checkpoint, or as a folder that transformers or PEFT loads."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from tpullm.base.files import read_bytes
from tpullm.config import Resume
from tpullm.errors import CheckpointError, ConfigError
from tpullm.weights import layout, saved
from tpullm.weights.config import overridden
from tpullm.weights.extra import Extra, read_extra
from tpullm.weights.tensors import FLOATS, open_weights
from tpullm.weights.tracking import ReadTensor
from tpullm.weights.updates import NamedUpdate

SHARD_BYTES = 1 << 30
"""Tensors are written, and an Orbax folder is read, about this much at a time."""

NamedTensors = Iterable[tuple[str, np.ndarray]]
Shard = dict[str, np.ndarray]


class UnusedTensors:
    """A checkpoint's tensors that the model does not run, such as an MTP head's. A save must still hold them.

    They stay on disk, except for those that `update_weights` has replaced.
    """

    def __init__(self, folder: Path | None) -> None:
        self.replaced: dict[str, np.ndarray] = {}
        self.folders = [folder] if folder else []
        # A save is removed when its checkpoint is saved over, and the next one holds the same unused tensors.
        if folder and saved.is_save(folder.name):
            self.folders.append(folder.parent)

    def read(self, names: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
        on_disk = sorted(set(names) - self.replaced.keys())
        read = self._disk_reader(on_disk) if on_disk else self.replaced.__getitem__
        for name in names:
            yield name, self.replaced[name] if name in self.replaced else np.array(read(name))

    def conform(self, update: NamedUpdate, names: Collection[str]) -> dict[str, np.ndarray]:
        """Return a checked copy of each named tensor that is given and that the model has not taken."""
        spellings = update.spellings(sorted(names))
        copies = {}
        for name, old in self.read([name for name in spellings if spellings[name] in update.untaken]):
            dtype = None if old.dtype.name in FLOATS else old.dtype
            value = update.take(spellings[name], old.shape, dtype)
            with np.errstate(over="ignore"):
                copies[name] = np.array(value, old.dtype, order="C")
            # Gemma 4's towers store infinite bounds.
            if not (np.isfinite(copies[name]) | (copies[name] == old)).all():
                raise CheckpointError(f"{name!r} holds NaN, infinity or a number too large for {old.dtype}")
        return copies

    def _disk_reader(self, names: list[str]) -> ReadTensor:
        for folder in self.folders:
            with suppress(CheckpointError):
                if (weights := open_weights(saved.latest_save(folder))).names >= set(names):
                    return weights.read
        raise CheckpointError(
            f"{len(names)} tensors that tpullm does not run, such as {names[0]!r}, have to be read from "
            f"{self.folders[0]}, which no longer has them. Put that folder back, and try again."
        )


class CheckpointWriter:
    def __init__(
        self, folder: Path | None, tokenizer_folder: Path | None, config: Mapping[str, object]
    ) -> None:
        """The small files are read at once, since their folders may not last. `config` is config.json's."""
        self._config, self._files = config, _read_small_files(folder, tokenizer_folder)
        self.unused = UnusedTensors(folder)

    def save(
        self, path: str | os.PathLike[str], tensors: NamedTensors, resume: Resume, extra: object
    ) -> None:
        folder, files, encoded = saved.local_path(path), self._small_files(), Extra.of(extra)
        with saved.new_save(folder) as save:
            _write_files(save, files)
            weights = {}
            for number, shard in enumerate(_shards(tensors)):
                weights[f"weights-{number}"] = saved.write_arrays(save / f"weights-{number}", shard)
            encoded.write(save)
            checksums = {name: saved.file_checksum(data) for name, data in files.items()}
            contents = {"resume": asdict(resume), "files": checksums, "weights": weights}
            saved.write_record(save / saved.CONTENTS, contents)
            _check_opens(save)
        if folder not in self.unused.folders:  # in case the first does not last
            self.unused.folders.append(folder)

    def export(self, path: str | os.PathLike[str], tensors: NamedTensors, *, untied: bool = False) -> None:
        """`untied` says that `tensors` has two tables where the model has one."""
        folder, files = saved.local_path(path), self._small_files(untied)
        with saved.new_export(folder) as save:
            _write_files(save, files)
            sizes = []
            for number, shard in enumerate(_shards(tensors)):
                _write_tensors(save / str(number), shard, save / "config.json")
                sizes.append({name: tensor.nbytes for name, tensor in shard.items()})
            _name_shards(save, sizes)

    def _small_files(self, untied: bool = False) -> dict[str, bytes]:
        try:
            return {**self._files, "config.json": _json(_untied(self._config) if untied else self._config)}
        except (TypeError, ValueError) as error:
            raise ConfigError(f"hf_overrides cannot be written to config.json: {error}") from None


def export_adapter(path: str | os.PathLike[str], config: Mapping[str, object], tensors: Shard) -> None:
    with saved.new_export(saved.local_path(path)) as save:
        _write_files(save, {layout.ADAPTER_CONFIG: _json(config)})
        _write_tensors(save / layout.ADAPTER_WEIGHTS, tensors, save / layout.ADAPTER_CONFIG)


def saved_config(
    stored: Mapping[str, object], overrides: Mapping[str, object], dtype: str
) -> dict[str, object]:
    """Return config.json as it is saved: with `hf_overrides`, and with the dtype of the engine's weights."""
    return _with_dtype({**overridden(stored, overrides), "dtype": None}, dtype)


def _untied(config: Mapping[str, object]) -> dict[str, object]:
    """Versions of transformers read this from the outer config or from the text model's."""
    text = config.get("text_config")
    inner = {"text_config": _untied(text)} if isinstance(text, Mapping) else {}
    return {**config, **inner, "tie_word_embeddings": False}


def _json(values: Mapping[str, object]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"


def _write_tensors(path: Path, tensors: Shard, config: Path) -> None:
    """safetensors makes a file that only its owner can read, so it is given the config's permissions."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(config.stat().st_mode)


def _write_files(save: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (save / name).parent.mkdir(exist_ok=True)
        (save / name).write_bytes(data)


def _shards(tensors: NamedTensors) -> Iterator[Shard]:
    """Group tensors into shards. Each is emptied once it is written, so only one is in memory."""
    shard: Shard = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
    shard.clear()


def _check_opens(save: Path) -> None:
    """Read it all back, since the save before it is about to be deleted."""
    try:
        saved.check_save(save)
        saved.SavedWeights(save).check()
        read_extra(save, None)
    except CheckpointError as error:
        raise CheckpointError(
            f"What was written to {save.parent} does not read back, so it was dropped and any earlier save "
            f"was kept. Try another folder. The cause: {error}"
        ) from error


def _with_dtype(values: Mapping[str, object], dtype: str) -> dict[str, object]:
    """Weights are saved as the engine holds them, and a reader that believed the old type would round."""
    sections = {k: _with_dtype(v, dtype) for k, v in values.items() if isinstance(v, Mapping)}
    return {**values, **sections, **{key: dtype for key in ("dtype", "torch_dtype") if key in values}}


def _read_small_files(folder: Path | None, tokenizer_folder: Path | None) -> dict[str, bytes]:
    paths: dict[str, Path] = {}
    model_files = (*layout.GENERATION_FILES, *layout.IMAGE_FILES, *layout.EMBEDDING_FILES)
    for source, patterns in ((tokenizer_folder, layout.TOKENIZER_FILES), (folder, model_files)):
        if source:
            paths |= {name: source / name for name in layout.files_among(layout.files_in(source), patterns)}
    files = {}
    for name, path in paths.items():
        # Whatever the engine needs it has read already, so one that is absent or unreadable is of no use.
        with suppress(CheckpointError):
            files[name] = read_bytes(path)
    return files


def _name_shards(save: Path, sizes: list[dict[str, int]]) -> None:
    count = len(sizes)
    numbered = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    names = numbered if count > 1 else [layout.SINGLE]
    for number, name in enumerate(names):
        (save / str(number)).rename(save / name)
    if count > 1:
        places = {tensor: name for name, shard in zip(names, sizes, strict=True) for tensor in shard}
        metadata = {"total_size": sum(sum(shard.values()) for shard in sizes)}
        (save / layout.INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": places}))
