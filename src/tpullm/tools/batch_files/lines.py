"""What one line of an input asks for, as OpenAI's batch format or a data set writes it."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tpullm.errors import RequestError
from tpullm.tools.batch_files.fields import CHAT, COMPLETIONS, KEYS, OPENAI_ONLY, OTHER_ENGINES

_ENVELOPE = ("custom_id", "method", "url", "body")
# These are settings or nearly so, but far more often the columns of a data set.
_DATA = ("audio", "modalities", "moderation", "verbosity", "speed", "spot", "tool", "function", "logprob")
# Other engines nest their settings under these keys, which data sets use too.
_NESTS = (
    *("samplingparams", "generationconfig", "generationkwargs", "genkwargs", "inferenceconfig"),
    *("parameters", "params", "options", "settings", "config", "kwargs", "extrabody", "body"),
)


@dataclass(frozen=True)
class Line:
    url: object
    body: object
    columns: dict[str, Any]
    """The keys that are no part of the request. Its result repeats them."""
    is_plain: bool

    @classmethod
    def read(cls, record: Mapping[str, Any]) -> "Line":
        """Split a line into its request and its columns, or raise RequestError."""
        if _is_openais(record):
            if str(record.get("method", "POST")).upper() != "POST":
                raise RequestError('its method must be "POST"')
            if isinstance(record["body"], Mapping) and record["body"].get("stream"):
                raise RequestError("a batch cannot stream; leave stream out")
            columns = {key: value for key, value in record.items() if key not in _ENVELOPE}
            return cls(record.get("url"), record["body"], columns, is_plain=False)
        urls = [url for url in (CHAT, COMPLETIONS) if record.get(KEYS[url][0]) is not None]
        if len(urls) != 1:
            raise RequestError('it needs one of "prompt" and "messages", or OpenAI\'s "url" and "body"')
        (url,) = urls
        body = {key: value for key, value in record.items() if key in KEYS[url]}
        columns = {key: value for key, value in record.items() if key not in body and key != "custom_id"}
        return cls(url, body, columns, is_plain=True)

    def check_columns(self) -> None:
        """Refuse a column that was meant as a setting, since it would do nothing."""
        for key, value in self.columns.items():
            if remedy := _remedy_for_column(key, value):
                remedy = remedy if self.is_plain else 'settings belong in "body"'
                raise RequestError(
                    f"its key {key!r:.100} would do nothing: {remedy}. If it is data, give it another name"
                )


def named_model(record: Mapping[str, Any]) -> str | None:
    """Return the model that a line names, if it names one."""
    body = record["body"] if _is_openais(record) else record
    name = body.get("model") if isinstance(body, Mapping) else None
    return name if name and isinstance(name, str) else None


def _is_openais(record: Mapping[str, Any]) -> bool:
    return "body" in record and "prompt" not in record and "messages" not in record


def _bare(name: str) -> str:
    """Return a name without case or punctuation, so that `maxTokens` is `max_tokens`."""
    return re.sub(r"[\W_]", "", name).lower()


_SETTINGS = {_bare(name): name for url in (CHAT, COMPLETIONS) for name in KEYS[url][1:]}
_REMEDIES = {_bare(name): remedy for name, remedy in (OPENAI_ONLY | OTHER_ENGINES).items()} | {
    bare: f"write it as {name!r}" for bare, name in _SETTINGS.items()
}


def _remedy_for_column(key: str, value: object) -> str | None:
    """Say what to do about a column that is a setting or holds some, and nothing for one that is data."""
    if isinstance(value, Mapping) and _bare(key) in _NESTS:
        nested = next((name for name in value if _remedy_for_name(name[:100])), None)
        return nested and f'move {nested!r:.100} out of it, beside "prompt" or "messages"'
    return None if value in (None, "") else _remedy_for_name(key[:100])


@lru_cache(1024)
def _remedy_for_name(key: str) -> str | None:
    bare = _bare(key)
    if bare in _DATA:
        return None
    if key in _SETTINGS.values():
        places = [f'"{KEYS[url][0]}"' for url in (CHAT, COMPLETIONS) if key in KEYS[url]]
        return f"it belongs beside {' or '.join(places)}"
    if bare in _REMEDIES:
        return _REMEDIES[bare]
    # A slip keeps the first letter, so `n_tokens` is not `min_tokens`.
    names = [name for name in _REMEDIES if name[0] == bare[:1] and name not in _DATA]
    swapped = [name for name in names if sorted(name) == sorted(bare)]
    slips = swapped or difflib.get_close_matches(bare, names, 1, 0.88)
    return _REMEDIES[slips[0]] if slips else None
