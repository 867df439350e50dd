"""Turn a model's name into a folder, downloading from the Hugging Face Hub if need be."""

import glob
import os
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tpullm.checkpoints.layout import SMALL_FILES, files_among, missing_files
from tpullm.checkpoints.records import latest_save
from tpullm.errors import CheckpointError

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LISTING_TIMEOUT_S = 30
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class _Unreachable(CheckpointError):
    """The Hub gave no answer, as opposed to a refusal."""


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    weights: bool = True,
    files: Collection[str] = SMALL_FILES,
) -> Path:
    """The folder of `model`, which is a local folder, a tpullm checkpoint or a Hub id.

    A cached copy that has what the caller will read is used without asking the Hub, even if its branch
    has moved since.
    """
    name = os.fspath(model)
    if not name.strip():
        raise CheckpointError(f"The model is {name!r}. Give a folder, or a Hub id such as 'owner/name'.")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.lexists(path) or not isinstance(model, str) or not _REPO_ID.fullmatch(name):
        return latest_save(_local_folder(name, path, revision))
    if revision is not None and (not revision.strip() or revision.startswith("/") or ".." in revision):
        raise CheckpointError(f"revision={revision!r} is not valid. Give a branch, a tag or a commit.")
    return _hub_folder(name, revision or "main", files, weights)


def _local_folder(name: str, path: Path, revision: str | None) -> Path:
    if os.path.isfile(path):
        raise CheckpointError(
            f"{path} is a file. Give the folder that holds config.json and the safetensors weights, "
            f"which may be {path.parent}."
        )
    if not os.path.isdir(path):
        raise CheckpointError(
            f"The model {name!r} is not a folder ({path} does not exist). "
            "Check the path, or give a Hub id such as 'owner/name'."
        )
    if revision is not None:
        raise CheckpointError(
            f"revision={revision!r} applies only to Hub ids, and {path} is a local folder. Leave it out."
        )
    return path


def _hub_folder(repo_id: str, revision: str, files: Collection[str], weights: bool) -> Path:
    snapshot, listing = _cached(repo_id, revision)
    usable = None
    with suppress(CheckpointError):  # no reason to stop here: the branch may have gained what is lacking
        if snapshot and not missing_files(repo_id, snapshot, listing or os.listdir(snapshot), files, weights):
            usable = snapshot
    if usable and listing:
        return usable
    try:
        return _download(repo_id, revision, files, weights)
    except CheckpointError:
        raise
    except Exception as error:  # the HTTP client, and so its errors, differs between versions
        problem = _explain(error, repo_id, revision)
        if not (usable and isinstance(problem, _Unreachable)):
            raise problem from error
    warnings.warn(
        f"The Hub cannot be reached, so the cached copy of {repo_id}, which another program fetched, "
        "is used without checking that it has the model's generation config and chat template.",
        stacklevel=1,  # an engine asks twice, and should warn once
    )
    return usable


def _cached(repo_id: str, revision: str) -> tuple[Path | None, list[str]]:
    """The revision's folder in the cache, and its files on the Hub if the cache has their list."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    snapshot, listing = None, []
    with suppress(errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
        found = (try_to_load_from_cache(repo_id, name, revision=revision) for name in SMALL_FILES)
        snapshot = next((Path(path).parent for path in found if isinstance(path, str)), None)
        listing = [file.path for file in get_cached_repo_tree(repo_id, revision=revision)]
    return snapshot, listing


def _download(repo_id: str, revision: str, files: Collection[str], weights: bool) -> Path:
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download

    def fetch(names: list[str], at: str) -> Path:
        return Path(snapshot_download(repo_id, revision=at, allow_patterns=list(map(glob.escape, names))))

    # The calls below would ask as well, but with no time limit.
    info = HfApi().model_info(repo_id, revision=revision, timeout=_LISTING_TIMEOUT_S)
    # A mirror may list a newer commit than it holds, so the folder of a file that it serves decides.
    if small := files_among([file.rfilename for file in info.siblings or ()], SMALL_FILES):
        path = Path(hf_hub_download(repo_id, small[0], revision=revision))
        revision = path.parents[small[0].count("/")].name
    listing = HfApi().list_repo_files(repo_id, revision=revision)
    # All the small files, since a save copies even those that the engine does not read.
    snapshot = fetch(files_among(listing, SMALL_FILES), revision)
    for _ in range(2):  # the second round is for the shards, which the index names
        if names := missing_files(repo_id, snapshot, listing, files, weights):
            fetch(names, snapshot.name)
    return snapshot


def _explain(error: BaseException, name: str, revision: str) -> CheckpointError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # it blames the network for a 403 too
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(
            f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return CheckpointError(
            f"{name!r} is neither a folder under {Path.cwd()} nor a model on the Hub. "
            f"Check the spelling; if the model is private, {_LOG_IN}."
        )
    cause, cache = f"{type(error).__name__}: {str(error).strip()}", constants.HF_HUB_CACHE
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if status == 429:
        return _Unreachable(f"The Hub has had too many requests for {name} ({cause}). Wait, or {_LOG_IN}.")
    if 400 <= status < 500:
        return CheckpointError(
            f"The Hub refused {name} ({cause}). Check the name and revision, and {_LOG_IN} "
            "with a token that may read it."
        )
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return CheckpointError(
            f"{name} cannot be saved in {cache} ({cause}). Make room there, or set HF_HOME."
        )
    return _Unreachable(
        f"{name} (revision {revision!r}) is not completely cached in {cache}, and the Hub cannot be "
        f"reached ({cause}). Check the network and HF_HUB_OFFLINE, or give a local folder."
    )
