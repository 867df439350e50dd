"""Writes and edits checkpoints with NumPy alone."""

import json
import shutil

import numpy as np

from tpullm.weights.safetensors import SafetensorsFolder

_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_CODES |= {"int8": "I8", "uint8": "U8", "int32": "I32", "int64": "I64"}


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    header, at = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        extent = [at, at := at + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": extent}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(tensor.tobytes() for tensor in tensors.values())
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read(folder):
    weights = SafetensorsFolder(folder)
    tensors = {name: np.array(weights.read(name)) for name in sorted(weights.names)}
    return json.loads((folder / "config.json").read_text()), tensors


def respelled(folder, copy, drop=(), **keys):
    """A copy whose config.json, or the text_config in it, has other keys."""
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    text = config.get("text_config", config)
    for key in drop:
        del text[key]
    text.update(keys)
    (copy / "config.json").write_text(json.dumps(config))
    return copy
