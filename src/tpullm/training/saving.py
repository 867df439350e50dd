"""Writes a live model as a tpullm checkpoint, or as a folder that transformers loads."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import jax
import numpy as np

from tpullm.base.files import read_bytes, read_json
from tpullm.config import EngineConfig, Resume
from tpullm.errors import CheckpointError, ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import on_own_mesh
from tpullm.layers.decoder import Decoder
from tpullm.training.extra import Extra, read_extra
from tpullm.training.unloading import unload
from tpullm.training.unused import UnusedTensors
from tpullm.weights import staging
from tpullm.weights.arrays import write_arrays
from tpullm.weights.config import overridden
from tpullm.weights.layout import (
    EMBEDDING_FILES,
    GENERATION_FILES,
    IMAGE_FILES,
    INDEX,
    SINGLE,
    TOKENIZER_FILES,
    files_among,
    files_in,
)
from tpullm.weights.records import CONTENTS, write_record
from tpullm.weights.saved import SavedWeights, check_save, file_checksum

SHARD_BYTES = 1 << 30
"""Tensors are written, and an Orbax folder is read, about this much at a time."""

_MODEL_FILES = (*GENERATION_FILES, *IMAGE_FILES, *EMBEDDING_FILES)
Shard = Mapping[str, np.ndarray]


class Saver:
    def __init__(
        self,
        folder: Path | None,
        tokenizer_folder: Path | None,
        config: EngineConfig,
        setup: ModelSetup,
        names: Collection[str],
        unused: UnusedTensors,
    ) -> None:
        """`names` are those of the tensors in `folder`. Its small files are read now, as it may not last."""
        self._blueprint, self._names, self._quantization = setup, names, config.quantization
        stored = read_json(folder / "config.json") if folder else {"model_type": setup.model_type}
        values = overridden(stored, config.hf_overrides or {})
        self._config = _with_dtype({**values, "dtype": None}, setup.dtype.name)
        self._files = _read_files(folder, tokenizer_folder)
        self._unused = unused

    @on_own_mesh
    def save(self, path: str | os.PathLike[str], model: Decoder, resume: Resume, extra: object) -> None:
        folder, files = staging.local_path(path), self._small_files()
        encoded = Extra.of(extra)
        weights: dict[str, dict[str, int]] = {}

        def write(shard: Shard) -> None:
            name = f"weights-{len(weights)}"
            weights[name] = write_arrays(save / name, shard)

        with staging.new_save(folder) as save:
            self._write(save, files, model, write)
            encoded.write(save)
            checksums = {name: file_checksum(data) for name, data in files.items()}
            write_record(save / CONTENTS, {"resume": asdict(resume), "files": checksums, "weights": weights})
            _check_opens(save)
        self._unused.saved_to(folder)

    @on_own_mesh
    def export(self, path: str | os.PathLike[str], model: Decoder) -> None:
        from safetensors import SafetensorError
        from safetensors.numpy import save_file

        folder, files = staging.local_path(path), self._small_files()
        sizes: list[dict[str, int]] = []

        def write(shard: Shard) -> None:
            try:
                save_file(dict(shard), save / str(len(sizes)), {"format": "pt"})
            except SafetensorError as error:
                raise OSError(str(error)) from error
            sizes.append({name: tensor.nbytes for name, tensor in shard.items()})

        with staging.new_export(folder) as save:
            self._write(save, files, model, write)
            _name_shards(save, sizes)

    def _small_files(self) -> dict[str, bytes]:
        """Also refuses what cannot be saved, before anything is written."""
        if self._blueprint.is_quantized:
            cause = f"quantization={self._quantization!r}" if self._quantization else "quantization_config"
            raise ConfigError(
                f"a quantized model cannot be saved, and this one has {cause}; save an unquantized engine, "
                "and pass quantization when you open the result"
            )
        if jax.process_count() > 1:
            raise ConfigError(f"saving works on one host, and this program runs on {jax.process_count()}")
        try:
            return {**self._files, "config.json": json.dumps(self._config, indent=2).encode() + b"\n"}
        except (TypeError, ValueError) as error:
            raise ConfigError(f"hf_overrides cannot be written to config.json: {error}") from None

    def _write(
        self, save: Path, files: Mapping[str, bytes], model: Decoder, write: Callable[[Shard], None]
    ) -> None:
        for name, data in files.items():
            (save / name).parent.mkdir(exist_ok=True)
            (save / name).write_bytes(data)
        shards = _Shards(write)
        unused = unload(self._blueprint.model, self._names, model, shards.add)
        read = self._unused.reader(unused)
        for name in unused:  # the model runs without them, but transformers and draft heads need them
            shards.add(name, np.array(read(name)))
        shards.flush()


class _Shards:
    def __init__(self, write: Callable[[Shard], None]) -> None:
        self._write, self._bytes = write, 0
        self._held: dict[str, np.ndarray] = {}

    def add(self, name: str, tensor: np.ndarray) -> None:
        if self._bytes + tensor.nbytes > SHARD_BYTES:
            self.flush()
        self._held[name], self._bytes = tensor, self._bytes + tensor.nbytes

    def flush(self) -> None:
        if self._held:
            self._write(self._held)
        self._held, self._bytes = {}, 0


def _check_opens(save: Path) -> None:
    """Reads it all back, as the save before it is about to be deleted."""
    try:
        check_save(save)
        SavedWeights(save).check()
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


def _read_files(folder: Path | None, tokenizer_folder: Path | None) -> dict[str, bytes]:
    paths: dict[str, Path] = {}
    for source, patterns in ((tokenizer_folder, TOKENIZER_FILES), (folder, _MODEL_FILES)):
        if source:
            paths |= {name: source / name for name in files_among(files_in(source), patterns)}
    files = {}
    for name, path in paths.items():
        # Whatever the engine needs it has read already, so one that is absent or unreadable is of no use.
        with suppress(CheckpointError):
            files[name] = read_bytes(path)
    return files


def _name_shards(save: Path, sizes: list[dict[str, int]]) -> None:
    count = len(sizes)
    names = [SINGLE] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    for number, name in enumerate(names):
        (save / str(number)).rename(save / name).chmod((save / "config.json").stat().st_mode)
    if count > 1:
        places = {tensor: name for name, shard in zip(names, sizes, strict=True) for tensor in shard}
        total = sum(sum(shard.values()) for shard in sizes)
        (save / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}))
