"""Recognizes what people give in place of a model's folder, to tell them what it is and what to do."""

import fnmatch
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tpullm.errors import CheckpointError

_USE_RELEASE = "Use the release of the same model that has config.json and safetensors weights."
_GGUF = f"tpullm does not read GGUF. {_USE_RELEASE} quantization='int8' or 'int4' shrinks it on loading."
_ADAPTER = (
    "That is a PEFT adapter, not a whole model. Open the model that base_model_name_or_path names in its "
    "adapter_config.json, with max_loras=1, and give the adapter's folder to engine.add_lora(name, folder)."
)
_PICKLE = (
    "That is a pickle, which can run code when read, so tpullm never opens it. "
    "Convert the model to safetensors, for example with transformers' save_pretrained()."
)
# Patterns of file names, and what each means. The first that matches decides.
_OTHER_WEIGHTS = (
    (("adapter_config.json", "adapter_model.*"), _ADAPTER),
    (("*.gguf",), _GGUF),
    (("params.json",), f"That is Meta's or Mistral's own layout. {_USE_RELEASE}"),
    (("model_index.json",), "That is a diffusers pipeline, and tpullm runs language models."),
    (("*.bin", "*.pt", "*.pth", "*.ckpt"), _PICKLE),
    (("*.onnx",), f"tpullm does not read ONNX. {_USE_RELEASE}"),
    (
        ("*.h5", "*.keras", "*.msgpack", "*.nemo", "*.npz"),
        f"tpullm does not read that format. {_USE_RELEASE}",
    ),
    (("_checkpoint_metadata", "*.ocdbt"), f"That is another program's Orbax checkpoint. {_USE_RELEASE}"),
)
_HUB_URL = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)(?:/.*)?")
_GGUF_TAG = re.compile(r"[\w./-]{2,}:[\w.-]+")


def other_weights(file_names: Collection[str]) -> str | None:
    """Name a file that holds weights in another format, and go on to say what to do about it."""
    for patterns, advice in _OTHER_WEIGHTS:
        for name in sorted(file_names):
            base = PurePosixPath(name).name.lower()
            # Trainer leaves training_args.bin beside weights of any format.
            if base != "training_args.bin" and any(fnmatch.fnmatch(base, pattern) for pattern in patterns):
                return f"{name}. {advice}"
    return None


def no_config_error(model: str, file_names: Collection[str]) -> CheckpointError:
    """Explain a folder or repository that has these files and no config.json."""
    problem = f"{model} has no config.json"
    if other := other_weights([name for name in file_names if "/" not in name]):
        return CheckpointError(f"{problem}, only {other}")
    if inner := sorted(fnmatch.filter(file_names, "*/config.json")):
        return CheckpointError(
            f"{problem}, but its subfolder {PurePosixPath(inner[0]).parent} has. "
            "Give the local path of the subfolder that holds the model."
        )
    if snapshots := sorted(fnmatch.filter(file_names, "snapshots/*")):
        return CheckpointError(
            f"{problem}: it is part of the Hub's cache. Give its Hub id, or its folder {snapshots[0]}."
        )
    if other := other_weights(file_names):
        return CheckpointError(f"{problem}, only {other}")
    if fnmatch.filter(file_names, "tokenizer*") and not fnmatch.filter(file_names, "*.safetensors"):
        return CheckpointError(f"{problem} and no weights, only a tokenizer. Give it as tokenizer=.")
    return CheckpointError(
        f"{problem}. Give a model in transformers' format, which has that file beside safetensors weights."
    )


def not_a_folder_error(name: str, path: Path) -> CheckpointError:
    """Explain a name that is neither a folder nor a Hub id. `path` is the name made absolute."""
    if os.path.isfile(path):
        if other := other_weights([path.name]):
            return CheckpointError(f"The model is a file in {path.parent}, {other}")
        return CheckpointError(
            f"{path} is a file. Give the folder that holds config.json and the safetensors weights, "
            f"which may be {path.parent}."
        )
    if name.lower().endswith(".gguf") or _GGUF_TAG.fullmatch(name):
        return CheckpointError(f"{name!r} names a GGUF file, as llama.cpp or Ollama would. {_GGUF}")
    if url := _HUB_URL.fullmatch(name):
        return CheckpointError(f"{name!r} is the address of a page. Give the Hub id, {url[1]!r}.")
    return CheckpointError(
        f"The model {name!r} is not a folder ({path} does not exist). "
        "Check the path, or give a Hub id such as 'owner/name'."
    )
