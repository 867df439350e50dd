"""Read tokenizer.json, the format of the tokenizers library, and convert Kimi's tiktoken.model to it."""

import base64
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpullm.base.files import RESTORE, parse_json, read_json, read_text
from tpullm.errors import CheckpointError
from tpullm.text.tokenizers.vocabulary import AddedToken, TokenizerConfig, Vocabulary, fallback_bytes

# Byte-level pieces show a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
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
        return bytes([_BYTE_OF[character] for character in piece])
    except KeyError:  # The library takes a piece outside the byte alphabet as plain text.
        return piece.encode()


# tiktoken.model, which lists tokens in the order of their merges

# The file does not say how text is cut into words. Code beside it does, and that is never run.
_KIMI_MODULES = ("tokenization_kimi.", "tokenization_moonshot.")
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_KIMI_WORDS = [
    r"\p{Han}+",
    *(
        rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    ),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
_RESERVED_TOKENS = 256
_LONGEST_TOKEN = 4096


def read_tiktoken_model(path: Path, config: TokenizerConfig) -> Vocabulary:
    settings = path.with_name("tokenizer_config.json")
    code = json.dumps(read_json(settings, missing_ok=True).get("auto_map"))
    if not any(module in code for module in _KIMI_MODULES):
        raise CheckpointError(
            f"{path} does not say how text is cut into words, and the auto_map in {settings.name} does not "
            "name Kimi's tokenizer, whose way tpullm knows. Convert it to a tokenizer.json."
        )
    ranks = _ranks(path)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    added = {
        id_: config.added_tokens.get(id_, AddedToken(f"<|reserved_token_{id_}|>", special=True))
        for id_ in range(len(ranks), len(ranks) + _RESERVED_TOKENS)
    }
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    pattern = {"Regex": "|".join(_KIMI_WORDS)}
    words = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    fields = {
        "version": "1.0",
        "added_tokens": [{"id": id_, **dataclasses.asdict(token)} for id_, token in added.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, to_bytes]},
        "decoder": to_bytes,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
    }
    return parse_tokenizer_json(json.dumps(fields), path, config)


def _ranks(path: Path) -> dict[str, int]:
    """Return each token's rank, by its spelling in the byte alphabet."""
    letters = {byte: letter for letter, byte in _BYTE_OF.items()}
    try:
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
            for token, rank in filter(None, map(str.split, read_text(path).splitlines()))
        }
    except ValueError as error:
        raise CheckpointError(f"{path} is not a list of tokens and ranks: {error}. {RESTORE}") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= _BYTE_OF.keys():
        raise CheckpointError(f"{path} lacks some ranks or some single bytes. {RESTORE}")
    if max(map(len, ranks)) > _LONGEST_TOKEN:
        raise CheckpointError(f"{path} has a token of more than {_LONGEST_TOKEN} bytes. {RESTORE}")
    return ranks
