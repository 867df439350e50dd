"""Which files of a model folder tpullm reads, and what to tell someone who gave another kind of folder."""

import fnmatch
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tpullm.base.files import RESTORE, read_json
from tpullm.errors import CheckpointError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MTP_FILE = "model_mtp.safetensors"
"""Quantizers put a model's MTP head here, beside the weights that they rewrote."""
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODELOPT_FILE = "hf_quant_config.json"
MODULES_FILE, POOLING_FILE = "modules.json", "1_Pooling/config.json"
CONFIG_FILES = ("config.json", MODELOPT_FILE)
TRANSFORMER_FILE, PROMPTS_FILE = "sentence_bert_config.json", "config_sentence_transformers.json"
EMBEDDING_FILES = (
    *(MODULES_FILE, TRANSFORMER_FILE, PROMPTS_FILE),
    *(f"[0-9]_{module}/config.json" for module in ("Pooling", "Normalize", "Dense", "LayerNorm")),
    *(f"[0-9]_{module}/{SINGLE}" for module in ("Dense", "LayerNorm")),
)
"""What sentence-transformers adds to a model's folder."""
GENERATION_FILES = ("generation_config.json",)
IMAGE_FILES = ("processor_config.json", "preprocessor_config.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    "tiktoken.model",
)
SMALL_FILES = (*CONFIG_FILES, *EMBEDDING_FILES, *GENERATION_FILES, *IMAGE_FILES, *TOKENIZER_FILES)
# An older file is not read if the newer one is there and has this key, if one is given.
_REPLACED_BY = {
    "chat_template.json": ("chat_template.jinja", None),
    "special_tokens_map.json": ("tokenizer_config.json", "added_tokens_decoder"),
    "added_tokens.json": ("tokenizer_config.json", "added_tokens_decoder"),
    "preprocessor_config.json": ("processor_config.json", "image_processor"),
}


def files_in(folder: Path) -> list[str]:
    """List a folder's entries and those of its subfolders, named as the Hub would name them."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def files_among(listing: Collection[str], patterns: Collection[str]) -> list[str]:
    """Return the names that match, with only the better of two tokenizers."""
    names = [name for pattern in patterns for name in fnmatch.filter(listing, pattern)]
    return [name for name in names if name != "tokenizer.model" or "tokenizer.json" not in names]


def missing_files(
    model: str, folder: Path, listing: Collection[str], files: Collection[str], weights: bool
) -> list[str]:
    """Return which of `files`, and perhaps of the weights, a partial copy of `listing` lacks."""
    if "config.json" in files and "config.json" not in listing:
        raise no_config_error(model, listing)
    needed = files_among(listing, files)
    if weights:
        needed += _weight_files(model, folder, listing) + files_among(listing, [MTP_FILE])
    return [name for name in needed if not (folder / name).is_file() and not is_replaced(folder, name)]


def is_replaced(folder: Path, name: str) -> bool:
    """Tell whether a newer file in the folder leaves this one unread."""
    if name not in _REPLACED_BY:
        return False
    newer, key = _REPLACED_BY[name]
    return (folder / newer).is_file() and (key is None or key in read_json(folder / newer))


def _weight_files(model: str, folder: Path, listing: Collection[str]) -> list[str]:
    """Shards are known only once the index is in the folder."""
    if SINGLE in listing and (INDEX not in listing or len(fnmatch.filter(listing, "*.safetensors")) == 1):
        return [SINGLE]
    if INDEX not in listing:
        raise no_weights_error(model, listing)
    if not (folder / INDEX).is_file():
        return [INDEX]
    shards = sorted({str(PurePosixPath(shard)) for shard in read_index(folder).values()})
    if SINGLE in listing and (SINGLE not in shards or not set(shards) <= set(listing)):
        return [SINGLE]  # the index is left from an earlier save
    if absent := set(shards).difference(listing):
        raise CheckpointError(f"{model}'s index names {min(absent)}, which it lacks. Try another revision.")
    return shards


def read_index(folder: Path) -> dict[str, str]:
    """Return the shard that the folder's index names for each tensor."""
    path = folder / INDEX
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f'{path} has no "weight_map" of tensor names to files. {RESTORE}')
    for tensor, shard in shards.items():
        # The name is judged, not its target: the Hub's cache links every file to one elsewhere.
        if not _is_inside(shard):
            raise CheckpointError(
                f"{path} puts {tensor!r} in {shard!r}, which is not a file inside the folder. "
                "Move the shard beside the index and name it without a path."
            )
    return shards


def no_weights_error(model: str, file_names: Collection[str]) -> CheckpointError:
    """Explain why a model with these files has nothing to load."""
    problem = f"{model} has neither {SINGLE} nor {INDEX}"
    if other := _other_weights(file_names):
        return CheckpointError(f"{problem}, only {other}")
    if stray := sorted(fnmatch.filter(file_names, "*.safetensors")):
        return CheckpointError(
            f"{problem}, only {stray[0]}. "
            f"Add the index that belongs to it, or rename it to {SINGLE} if it holds the whole model."
        )
    return CheckpointError(f"{problem}. Download the model's weights, or name the folder that holds them.")


def _is_inside(shard: object) -> bool:
    if not isinstance(shard, str) or "\\" in shard or "\0" in shard:
        return False
    path = PurePosixPath(shard)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


# What people give in place of a model's folder

_USE_RELEASE = "Use the release of the same model that has config.json and safetensors weights."
_GGUF = f"tpullm does not read GGUF. {_USE_RELEASE} quantization='int8' or 'int4' shrinks it on loading."
_UNREAD = f"tpullm does not read that format. {_USE_RELEASE}"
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
    ((ADAPTER_CONFIG, "adapter_model.*"), _ADAPTER),
    (("*.gguf",), _GGUF),
    (("params.json",), f"That is Meta's or Mistral's own layout. {_USE_RELEASE}"),
    (("model_index.json",), "That is a diffusers pipeline, and tpullm runs language models."),
    (("*.bin", "*.pt", "*.pth", "*.ckpt"), _PICKLE),
    (("*.onnx",), f"tpullm does not read ONNX. {_USE_RELEASE}"),
    (("*.h5", "*.keras", "*.msgpack", "*.nemo", "*.npz"), _UNREAD),
    (("_checkpoint_metadata", "*.ocdbt"), f"That is another program's Orbax checkpoint. {_USE_RELEASE}"),
)
_HUB_URL = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)(?:/.*)?")
_GGUF_TAG = re.compile(r"[\w./-]{2,}:[\w.-]+")


def _other_weights(file_names: Collection[str]) -> str | None:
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
    if other := _other_weights([name for name in file_names if "/" not in name]):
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
    if other := _other_weights(file_names):
        return CheckpointError(f"{problem}, only {other}")
    if fnmatch.filter(file_names, "tokenizer*") and not fnmatch.filter(file_names, "*.safetensors"):
        return CheckpointError(f"{problem} and no weights, only a tokenizer. Give it as tokenizer=.")
    return CheckpointError(
        f"{problem}. Give a model in transformers' format, which has that file beside safetensors weights."
    )


def not_a_folder_error(name: str, path: Path) -> CheckpointError:
    """Explain a name that is neither a folder nor a Hub id. `path` is the name made absolute."""
    if os.path.isfile(path):
        if other := _other_weights([path.name]):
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
