"""What tpullm needs of a Hub repository, and whether the local cache holds all of it."""

import json
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tpullm.checkpoints.layout import INDEX, SINGLE, no_weights_error, read_index
from tpullm.errors import CheckpointError
from tpullm.files import read_json

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_COMMIT = re.compile("[0-9a-f]{40}")
# Lists of a commit's files: ours, and those that recent versions of huggingface_hub keep.
_OUR_LISTINGS = "tpullm-listings"
_LISTINGS = (_OUR_LISTINGS, "trees")


def small_files(listing: Collection[str]) -> list[str]:
    """The configuration, tokenizer and chat template files among a repository's."""
    tokenizer = "tokenizer.json" if "tokenizer.json" in listing else "tokenizer.model"
    templates = [name for name in listing if re.fullmatch(r"additional_chat_templates/[^/]+\.jinja", name)]
    return [name for name in (*_SMALL_FILES, tokenizer, *templates) if name in listing]


def weight_files(repo_id: str, listing: Collection[str], snapshot: Path) -> list[str]:
    """The files with the weights. Shards are known only once the index is in the snapshot."""
    if INDEX in listing:
        shards = set(read_index(snapshot).values()) if (snapshot / INDEX).is_file() else set()
        return [INDEX, *sorted(str(PurePosixPath(shard)) for shard in shards)]
    if SINGLE in listing:
        return [SINGLE]
    raise no_weights_error(repo_id, listing)


@dataclass(frozen=True)
class CachedRepo:
    """One repository in huggingface_hub's cache, read without that library's slow imports."""

    cache: Path
    repo_id: str

    @property
    def _root(self) -> Path:
        return self.cache / f"models--{self.repo_id.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def find(self, revision: str) -> Path | None:
        """The revision's snapshot, complete or not."""
        ref = self._root / "refs" / revision
        commit = ref.read_text(errors="replace").strip() if ref.is_file() else revision
        return self.snapshot(commit) if _COMMIT.fullmatch(commit) and self.snapshot(commit).is_dir() else None

    def listing(self, commit: str) -> list[str] | None:
        """The commit's files on the Hub. Only this tells a file not yet fetched from one it never had."""
        for folder in _LISTINGS:
            try:
                files = read_json(self._root / folder / f"{commit}.json").get("files")
            except CheckpointError:
                continue
            if isinstance(files, dict | list):
                return list(files)
        return None

    def missing(self, snapshot: Path, listing: Collection[str], weights: bool) -> list[str]:
        """The needed files that are not there. A file appears in a snapshot only once it is whole."""
        needed = small_files(listing) + (weight_files(self.repo_id, listing, snapshot) if weights else [])
        return [name for name in needed if not (snapshot / name).is_file()]

    def record(self, revision: str, commit: str, listing: Collection[str]) -> None:
        """Keep what the Hub said, so that the next start need not ask."""
        _write(self._root / _OUR_LISTINGS / f"{commit}.json", json.dumps({"files": sorted(listing)}))
        if revision != commit:
            _write(self._root / "refs" / revision, commit)


def _write(path: Path, text: str) -> None:
    # Another process may be starting on the same model, and must not see half a file.
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    draft.write_text(text)
    draft.replace(path)
