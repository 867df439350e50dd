"""Turn a model's name into a folder, downloading from the Hugging Face Hub if need be."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path

from tpullm.checkpoints.hub_cache import CachedRepo
from tpullm.checkpoints.layout import INDEX, SINGLE, no_weights_error
from tpullm.checkpoints.records import latest_save
from tpullm.errors import CheckpointError

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LISTING_TIMEOUT_S = 30
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class _Unreachable(CheckpointError):
    """The Hub gave no answer, as opposed to a refusal."""


def locate(model: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder of `model`, which is a local folder, a tpullm checkpoint or a Hub id.

    A complete cached copy is used without asking the Hub, even if its branch has moved since.
    """
    name = os.fspath(model)
    if not name.strip():
        raise CheckpointError(f"The model is {name!r}. Give a folder, or a Hub id such as 'owner/name'.")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.lexists(path) or not isinstance(model, str) or not _REPO_ID.fullmatch(name):
        return latest_save(_local_folder(name, path, revision))
    if revision is not None and (not revision.strip() or revision.startswith("/") or ".." in revision):
        raise CheckpointError(f"revision={revision!r} is not valid. Give a branch, a tag or a commit.")
    return _hub_folder(name, revision or "main", weights)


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


def _hub_folder(repo_id: str, revision: str, weights: bool) -> Path:
    from huggingface_hub import constants

    repo = CachedRepo(Path(constants.HF_HUB_CACHE), repo_id)
    snapshot = repo.find(revision)
    listing = repo.listing(snapshot.name) if snapshot else None
    if snapshot and listing is not None:
        # A listing without safetensors is no reason to stop here: the branch may have gained them.
        with contextlib.suppress(CheckpointError):
            if "config.json" in listing and not repo.missing(snapshot, listing, weights):
                return snapshot
    try:
        return _download(repo, revision, weights)
    except _Unreachable:
        if not snapshot or listing is not None or not _has_essentials(repo, snapshot, weights):
            raise
    warnings.warn(
        f"The Hub cannot be reached, so the cached copy of {repo_id}, which another program fetched, "
        "is used without checking that it has the model's generation config and chat template.",
        stacklevel=3,
    )
    return snapshot


def _has_essentials(repo: CachedRepo, snapshot: Path, weights: bool) -> bool:
    tokenizer = "tokenizer.model" if (snapshot / "tokenizer.model").is_file() else "tokenizer.json"
    tensors = INDEX if (snapshot / INDEX).is_file() else SINGLE
    return not repo.missing(snapshot, ["config.json", tokenizer, tensors], weights)


def _download(repo: CachedRepo, revision: str, weights: bool) -> Path:
    commit, listing = _ask_hub(repo, revision)
    snapshot = repo.snapshot(commit)
    if "config.json" not in listing:
        if any(name.endswith(".gguf") for name in listing):
            raise no_weights_error(repo.repo_id, listing)
        raise CheckpointError(f"{repo.repo_id} has no config.json. Name a model in transformers' format.")
    # The second round is for the shards, which the index fetched in the first one names.
    for _ in range(2):
        if names := repo.missing(snapshot, listing, weights):
            if absent := [name for name in names if name not in listing]:
                raise CheckpointError(
                    f"The index of {repo.repo_id} names {absent[0]}, which the repository lacks at "
                    f"revision {revision!r}. Try another revision."
                )
            _fetch(repo, revision, commit, names)
    if names := repo.missing(snapshot, listing, weights):
        raise CheckpointError(f"The download of {repo.repo_id} ended without {names[0]}. Try again.")
    # A read-only cache that is complete still serves; the Hub is then asked on every start.
    with contextlib.suppress(OSError):
        repo.record(revision, commit, listing)
    return snapshot


def _ask_hub(repo: CachedRepo, revision: str) -> tuple[str, list[str]]:
    """The revision's commit and its files."""
    import huggingface_hub

    try:
        info = huggingface_hub.model_info(repo.repo_id, revision=revision, timeout=_LISTING_TIMEOUT_S)
    except Exception as error:  # The HTTP client, and so its errors, differs between versions.
        raise _explain(error, repo, revision) from error
    if info.sha is None or info.siblings is None:
        raise CheckpointError(f"The Hub did not list the files of {repo.repo_id}. Check HF_ENDPOINT.")
    return info.sha, [file.rfilename for file in info.siblings]


def _fetch(repo: CachedRepo, revision: str, commit: str, names: list[str]) -> None:
    import huggingface_hub

    patterns = [glob.escape(name) for name in names]
    try:
        huggingface_hub.snapshot_download(
            repo.repo_id, revision=commit, allow_patterns=patterns, cache_dir=repo.cache
        )
    except Exception as error:
        raise _explain(error, repo, revision) from error


def _explain(error: Exception, repo: CachedRepo, revision: str) -> CheckpointError:
    from huggingface_hub import errors

    name = repo.repo_id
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
    cause = f"{type(error).__name__}: {str(error).strip()}"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return CheckpointError(
            f"The Hub refused {name} ({cause}). Check the name and revision, and {_LOG_IN}."
        )
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return CheckpointError(
            f"{name} cannot be saved in {repo.cache} ({cause}). Make room there, or set HF_HOME."
        )
    return _Unreachable(
        f"{name} (revision {revision!r}) is not completely cached in {repo.cache}, and the Hub cannot be "
        f"reached ({cause}). Check the network and HF_HUB_OFFLINE, or give a local folder."
    )
