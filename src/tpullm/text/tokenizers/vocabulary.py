"""The one form that every kind of tokenizer file is read into, and what tokenizer_config.json adds to it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpullm.base.files import RESTORE, read_json
from tpullm.errors import CheckpointError

SPACE_MARK = "▁"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_CLASSES_THAT_PAD_LEFT = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
_NO_LIMIT = 1e20  # transformers writes 1e30 for a model_max_length that it does not know.


@dataclass(frozen=True)
class Vocabulary:
    ids: Mapping[str, int]  # By piece: a token as the file spells it.
    special_ids: frozenset[int]
    named_tokens: Mapping[str, str]
    encode: Callable[[str, bool], list[int]]  # The flag asks for BOS and EOS, where the model has them.
    piece_bytes: Callable[[str], bytes]
    strips_first_space: bool  # Encoding puts a space before the text, which decoding takes off.
    added_pieces: frozenset[str] = frozenset()  # Those that are found whole wherever a text spells them.


def fallback_bytes(piece: str) -> bytes:
    """Return the byte that a piece such as <0x0A> stands for, or any other piece's text."""
    match = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.encode()


@dataclass(frozen=True)
class AddedToken:
    """Text that is cut out before the rest is tokenized. The fields are those of tokenizer.json."""

    content: str
    special: bool
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass(frozen=True)
class BatchSettings:
    """How texts are cut and padded. Only scripts use these, so they are checked on use."""

    padding_side: str = "right"
    truncation_side: str = "right"
    model_max_length: int | None = None


@dataclass(frozen=True)
class TokenizerConfig:
    added_tokens: Mapping[int, AddedToken]
    named_tokens: Mapping[str, str]  # Such as {"bos_token": "<s>"}; chat templates see these.
    special_texts: tuple[str, ...]  # The named tokens, and special ones without a name.
    chat_template: object  # As the file has it.
    response_template: object
    batches: BatchSettings
    # The rest matter to tokenizer.model alone: tokenizer.json has them built in.
    add_bos_token: bool | None
    add_eos_token: bool | None
    add_prefix_space: bool | None
    legacy: bool | None


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    path = folder / "tokenizer_config.json"
    fields = read_json(path, missing_ok=True)
    if "added_tokens_decoder" in fields:
        added = _added_tokens(fields["added_tokens_decoder"] or {}, path)
    else:
        fields |= read_json(folder / "special_tokens_map.json", missing_ok=True)
        old_path = folder / "added_tokens.json"
        by_id = {str(id_): {"content": text} for text, id_ in read_json(old_path, missing_ok=True).items()}
        added = _added_tokens(by_id, old_path)
    if str(fields.get("tokenizer_class")).startswith("GPTNeoXTokenizer"):
        fields.setdefault("pad_token", "<|padding|>")  # Pythia's files leave it to transformers' class.
    named, unnamed = _special_tokens(fields, path)
    return TokenizerConfig(
        added_tokens=added,
        named_tokens=named,
        special_texts=tuple(dict.fromkeys([*named.values(), *unnamed])),
        chat_template=fields.get("chat_template"),
        response_template=fields.get("response_template"),
        batches=_batch_settings(fields),
        add_bos_token=_flag(fields, "add_bos_token", path),
        add_eos_token=_flag(fields, "add_eos_token", path),
        add_prefix_space=_flag(fields, "add_prefix_space", path),
        legacy=_flag(fields, "legacy", path),
    )


def _batch_settings(fields: dict[str, Any]) -> BatchSettings:
    pads_left = str(fields.get("tokenizer_class")).startswith(_CLASSES_THAT_PAD_LEFT)
    length = fields.get("model_max_length")
    return BatchSettings(
        fields.get("padding_side") or ("left" if pads_left else "right"),
        fields.get("truncation_side") or "right",
        int(length) if isinstance(length, int | float) and length < _NO_LIMIT else None,
    )


def _flag(fields: dict[str, Any], key: str, path: Path) -> bool | None:
    value = fields.get(key)
    if value is not None and not isinstance(value, bool):
        raise CheckpointError(f"{path}: {key} is {value!r}. Write true or false, without quotes.")
    return value


def _added_tokens(entries: object, path: Path) -> dict[int, AddedToken]:
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path}: added_tokens_decoder is not an object of ids to tokens. {RESTORE}")
    tokens = {}
    for key, entry in entries.items():
        if not key.isdecimal() or not isinstance(entry, dict) or not _text(entry, f"token {key}", path):
            problem = f"the added token {key!r}: {entry!r} lacks an id or a text"
            raise CheckpointError(f"{path}: {problem}. {RESTORE}")
        flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
        tokens[int(key)] = AddedToken(entry["content"], *(bool(_flag(entry, flag, path)) for flag in flags))
    return dict(sorted(tokens.items()))


def _special_tokens(fields: dict[str, Any], path: Path) -> tuple[dict[str, str], list[str]]:
    named = {role: fields.get(role) for role in _ROLES}
    named |= {key: text for key, text in fields.items() if key.endswith("_token") and isinstance(text, str)}
    unnamed = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = fields.get(key) or []
        if isinstance(extra, dict):
            named |= extra
        else:
            unnamed += [_text(token, key, path) for token in (extra if isinstance(extra, list) else [extra])]
    texts = {role: _text(token, role, path) for role, token in named.items() if token is not None}
    return {role: text for role, text in texts.items() if text}, [text for text in unnamed if text]


def _text(token: object, key: str, path: Path) -> str:
    match token:
        case str(text) | {"content": str(text)}:
            return text
    raise CheckpointError(f'{path}: {key} is {token!r}. Write the token\'s text, such as "</s>".')
