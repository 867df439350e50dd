"""Turns a model's name into a folder, downloading from the Hugging Face Hub if need be."""

import glob
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tpullm.errors import CheckpointError
from tpullm.weights import layout
from tpullm.weights.layout import SMALL_FILES
from tpullm.weights.saved import Contents, is_saved, latest_save

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LISTING_TIMEOUT_S = 30
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Snapshot:
    """One version of a model's files. A load reads from one snapshot, whatever is published meanwhile."""

    folder: Path

    def fetch(self, files: Collection[str], *, weights: bool = False) -> Path:
        """Return the folder once it has those of `files` that the model has, and perhaps its weights."""
        return self.folder


@dataclass(frozen=True)
class _HubSnapshot(Snapshot):
    """One commit of a repository. Its folder in huggingface_hub's cache is named after the commit."""

    repo_id: str
    revision: str

    def fetch(self, files: Collection[str], *, weights: bool = False) -> Path:
        from huggingface_hub import snapshot_download

        try:
            listing = self._listing()
        except CheckpointError:
            if not self._seems_complete(files, weights):
                raise
            warnings.warn(
                f"The Hub cannot be asked, so the cached copy of {self.repo_id}, which another program "
                "fetched, is used without checking that it has the generation config and chat template.",
                stacklevel=1,  # an engine fetches twice, and should warn once
            )
            return self.folder
        for _ in range(2):  # the second round is for the shards, which the index names
            if missing := layout.missing_files(self.repo_id, self.folder, listing, files, weights):
                # All the small files too, since a save copies even those that the engine does not read.
                patterns = list(map(glob.escape, (*missing, *layout.files_among(listing, SMALL_FILES))))
                with _explained(self.repo_id, self.revision):
                    snapshot_download(self.repo_id, revision=self.folder.name, allow_patterns=patterns)
        return self.folder

    def _listing(self) -> list[str]:
        from huggingface_hub import HfApi, errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(self.repo_id, revision=self.folder.name)]
        with _explained(self.repo_id, self.revision):
            return HfApi().list_repo_files(self.repo_id, revision=self.folder.name)

    def _seems_complete(self, files: Collection[str], weights: bool) -> bool:
        try:
            listing = layout.files_in(self.folder)
            return not layout.missing_files(self.repo_id, self.folder, listing, files, weights)
        except CheckpointError:
            return False


def open_snapshot(model: str | os.PathLike[str], revision: str | None = None) -> Snapshot:
    """Find the current version of `model`, which is a local folder, a tpullm checkpoint or a Hub id.

    As in transformers, the Hub says where a branch points, and the cache does if the Hub cannot be asked.
    """
    name = os.fspath(model)
    if not name.strip():
        raise CheckpointError(f"The model is {name!r}. Give a folder, or a Hub id such as 'owner/name'.")
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.lexists(path) or not isinstance(model, str) or not _REPO_ID.fullmatch(name):
        if not os.path.isdir(path):
            raise layout.not_a_folder_error(name, path)
        if revision is not None:
            raise CheckpointError(
                f"revision={revision!r} applies only to Hub ids, and {path} is a local folder. Leave it out."
            )
        if is_saved(save := latest_save(path)) and not Contents.read(save).weights:
            raise CheckpointError(
                f"{path} holds a trainer's state, and no model. Open the model that was trained, and give "
                "this folder to Trainer.load_state."
            )
        return Snapshot(save)
    if revision is not None and (not revision.strip() or revision.startswith("/") or ".." in revision):
        raise CheckpointError(f"revision={revision!r} is not valid. Give a branch, a tag or a commit.")
    revision = revision or "main"
    with _explained(name, revision):
        return _HubSnapshot(_commit_folder(name, revision), name, revision)


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    weights: bool = True,
    files: Collection[str] = SMALL_FILES,
) -> Path:
    """Return the folder of `model`, for a caller that knows at once all that it will read."""
    return open_snapshot(model, revision).fetch(files, weights=weights)


def _commit_folder(repo_id: str, revision: str) -> Path:
    """Ask for one small file, and see where it lands. A mirror may list a newer commit than it serves."""
    from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

    def folder_of(name: str) -> Path:
        return Path(hf_hub_download(repo_id, name, revision=revision)).parents[name.count("/")]

    for name in SMALL_FILES:
        if isinstance(try_to_load_from_cache(repo_id, name, revision=revision), str):
            with suppress(errors.RemoteEntryNotFoundError):  # the branch has dropped this file
                return folder_of(name)
    info = HfApi().model_info(repo_id, revision=revision, timeout=_LISTING_TIMEOUT_S)
    listing = [file.rfilename for file in info.siblings or ()]
    if not (small_files := layout.files_among(listing, SMALL_FILES)):
        raise layout.no_config_error(repo_id, listing)
    return folder_of(small_files[0])


@contextmanager
def _explained(repo_id: str, revision: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # the HTTP client, and so its errors, differs between versions
        raise CheckpointError(_explanation(error, repo_id, revision)) from error


def _explanation(error: BaseException, name: str, revision: str) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # it blames the network for a 403 too
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Give one of its branches, tags or commits."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name!r} is neither a folder under {Path.cwd()} nor a model on the Hub. "
            f"Check the spelling; if the model is private, {_LOG_IN}."
        )
    cause, cache = f"{type(error).__name__}: {str(error).strip()}", constants.HF_HUB_CACHE
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if status == 429:
        return f"The Hub has had too many requests for {name} ({cause}). Wait, or {_LOG_IN}."
    if 400 <= status < 500:
        advice = f"Check the name and revision, and {_LOG_IN} with a token that may read it."
        return f"The Hub refused {name} ({cause}). {advice}"
    if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
        return f"{name} cannot be saved in {cache} ({cause}). Make room there, or set HF_HOME."
    return (
        f"{name} (revision {revision!r}) is not completely cached in {cache}, and the Hub cannot be "
        f"reached ({cause}). Check the network and HF_HUB_OFFLINE, or give a local folder."
    )
