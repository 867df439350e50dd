"""Which files of a model folder hold its weights."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tpullm.errors import CheckpointError
from tpullm.files import RESTORE, read_json

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def read_index(folder: Path) -> dict[str, str]:
    """The shard of each tensor, by the folder's index."""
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
    """Why a model with these files has nothing to load."""
    problem = f"{model} has neither {SINGLE} nor {INDEX}"
    for suffixes, advice in (
        (
            (".safetensors",),
            f"Add the index that belongs to it, or rename it to {SINGLE} if it holds the whole model.",
        ),
        (
            (".bin", ".pt", ".pth", ".ckpt"),
            "That is a pickle, which can run code when read, so tpullm never opens it. "
            "Convert the model to safetensors, for example with transformers' save_pretrained().",
        ),
        ((".gguf",), "tpullm does not read GGUF. Use the safetensors release of the same model."),
    ):
        if found := sorted(name for name in file_names if name.lower().endswith(suffixes)):
            return CheckpointError(f"{problem}, only {found[0]}. {advice}")
    return CheckpointError(f"{problem}. Download the model's weights, or name the folder that holds them.")


def _is_inside(shard: object) -> bool:
    if not isinstance(shard, str) or "\\" in shard or "\0" in shard:
        return False
    path = PurePosixPath(shard)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
