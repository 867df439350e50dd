"""Read tokenizer.json, the format of the tokenizers library."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpullm.base.files import RESTORE, parse_json
from tpullm.errors import CheckpointError
from tpullm.text.tokenizers.config import AddedToken, TokenizerConfig
from tpullm.text.tokenizers.vocabulary import Vocabulary, fallback_bytes

# Byte-level pieces show a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclasses.dataclass
class _Decoder:
    """A decoder that treats each token alone, but for the text's first space."""

    replacements: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    to_bytes: Callable[[str], bytes] = str.encode
    strips_first_space: bool = False


def parse_tokenizer_json(text: str, path: Path, config: TokenizerConfig) -> Vocabulary:
    fields = parse_json(text, path)
    decoder = _read_decoder(fields.get("decoder"), path)
    try:
        ids = _model_ids(fields["model"]["vocab"])
        if _add_configured_tokens(fields, ids, config) | _match_special_tokens_as_written(fields, config):
            text = json.dumps(fields)
        encode, token_to_id = _compile(text)
        added = {token["content"]: token for token in fields["added_tokens"]}
        # The library numbers added tokens itself, and its numbers are the ones that encoding gives.
        ids |= {content: token_to_id(content) for content in added if content}
    except Exception as error:  # The library raises plain Exceptions.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} is not a usable tokenizer: {cause}. {RESTORE}") from error
    special = {content for content, token in added.items() if token["special"]}
    special |= {token.content for token in config.added_tokens.values() if token.special}

    def piece_bytes(piece: str) -> bytes:
        if decoder.to_bytes is _byte_level_bytes and piece in added:
            return piece.encode()  # Added tokens are plain text, not in the byte alphabet.
        for old, new in decoder.replacements:
            piece = piece.replace(old, new)
        return decoder.to_bytes(piece)

    return Vocabulary(
        ids=ids,
        special_ids=frozenset(ids[piece] for piece in special.union(config.special_texts) if piece in ids),
        named_tokens=_default_names(special) | dict(config.named_tokens),
        encode=encode,
        piece_bytes=piece_bytes,
        strips_first_space=decoder.strips_first_space,
        added_pieces=frozenset(filter(None, added)),
    )


def _compile(text: str) -> tuple[Callable[[str, bool], list[int]], Callable[[str], int]]:
    """Return functions from text to ids and from piece to id. Only here do tokenizers 0.x and 1.x differ."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(text)
    if tokenizers.__version__.startswith("0."):
        tokenizer.no_truncation()
        tokenizer.no_padding()
    else:
        tokenizer.truncation = tokenizer.padding = None
        tokenizer = tokenizer.compile()
    return lambda text, special: tokenizer.encode(text, add_special_tokens=special).ids, tokenizer.token_to_id


def _model_ids(vocab: dict[str, int] | list[tuple[str, float]]) -> dict[str, int]:
    if not vocab:
        raise ValueError("its vocabulary is empty")
    return dict(vocab) if isinstance(vocab, dict) else {piece: id_ for id_, (piece, _) in enumerate(vocab)}


def _add_configured_tokens(fields: dict[str, Any], ids: dict[str, int], config: TokenizerConfig) -> bool:
    """Add the tokens that only tokenizer_config.json lists, and say whether there were any."""
    entries = fields.setdefault("added_tokens", [])
    known = {entry["content"] for entry in entries}
    named = [(ids[text], AddedToken(text, special=True)) for text in config.special_texts if text in ids]
    count = len(entries)
    for id_, token in [*config.added_tokens.items(), *named]:
        if token.content not in known:
            known.add(token.content)
            entries.append({"id": id_, **dataclasses.asdict(token)})
    return len(entries) > count


def _match_special_tokens_as_written(fields: dict[str, Any], config: TokenizerConfig) -> bool:
    """Stop special tokens from being normalized, and say whether any were.

    Llama 1's file normalizes them, which puts a space before each, so "a</s>" would hold no EOS.
    """
    changed = False
    for entry in fields["added_tokens"] if fields.get("normalizer") else ():
        if entry.get("normalized") and (entry["special"] or entry["content"] in config.special_texts):
            entry["normalized"], changed = False, True
    return changed


def _default_names(special: set[str]) -> dict[str, str]:
    """Give every role to GPT-2's one special token, since its files name none."""
    if special == {"<|endoftext|>"}:
        return dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    return {}


def _read_decoder(spec: object, path: Path) -> _Decoder:
    if spec is None:  # Without a decoder, the library puts a space between tokens.
        return _Decoder(to_bytes=lambda piece: b" " + piece.encode(), strips_first_space=True)
    decoder = _Decoder()
    joined = False  # Once tokens are joined, a step sees the whole text and can match across them.
    for step in _steps(spec):
        plain = not joined and decoder.to_bytes is str.encode
        match step:
            case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)} if plain:
                decoder.replacements.append((old, new))
            case {"type": "Metaspace", "replacement": str(mark), **rest} if plain:
                decoder.replacements.append((mark, " "))
                never = rest.get("prepend_scheme") == "never" or rest.get("add_prefix_space") is False
                decoder.strips_first_space = not never
            case {"type": "ByteFallback"} if plain:
                decoder.to_bytes = fallback_bytes
            case {"type": "ByteLevel"} if plain:
                decoder.to_bytes, joined = _byte_level_bytes, True
            case {"type": "Fuse"}:
                joined = True
            case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0} if joined:
                decoder.strips_first_space |= bool(start)
            case _:
                raise CheckpointError(
                    f"{path} has the decoder {json.dumps(step, ensure_ascii=False)}, which tpullm cannot "
                    "apply token by token. Use a byte-level or SentencePiece tokenizer."
                )
    return decoder


def _steps(spec: object) -> list[object]:
    match spec:
        case {"type": "Sequence", "decoders": list(decoders)}:
            return [step for decoder in decoders for step in _steps(decoder)]
    return [spec]


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return bytes([BYTE_OF[character] for character in piece])
    except KeyError:  # The library takes a piece outside the byte alphabet as plain text.
        return piece.encode()
