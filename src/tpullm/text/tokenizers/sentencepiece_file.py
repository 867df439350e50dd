"""Read tokenizer.model, the format of SentencePiece."""

import dataclasses
import re
from pathlib import Path

import sentencepiece

from tpullm.base.files import RESTORE, read_bytes
from tpullm.errors import CheckpointError
from tpullm.text.tokenizers import vocabulary
from tpullm.text.tokenizers.vocabulary import SPACE_MARK, AddedToken, TokenizerConfig, Vocabulary

# Text is encoded in stretches between added tokens, so SentencePiece must not add or trim spaces itself.
# This is the protobuf `normalizer_spec { add_dummy_prefix: false remove_extra_whitespaces: false }`,
# which overrides the model's own settings when appended to it.
_KEEP_SPACES = bytes.fromhex("1a 04 18 00 20 00")


def read_tokenizer_model(path: Path, config: TokenizerConfig) -> Vocabulary:
    data = read_bytes(path)
    model = _load(data + _KEEP_SPACES, path)
    ids = {piece: id_ for id_, piece in enumerate(model.id_to_piece(list(range(model.get_piece_size()))))}
    # The library does not tell a piece's type, but the symbols that a model's makers defined have no score.
    user_defined = [piece for piece, id_ in ids.items() if not (model.get_score(id_) or model.is_byte(id_))]
    roles = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
    named = {role: model.id_to_piece(id_) for role, id_ in roles.items() if id_ >= 0}
    named.update(config.named_tokens)
    added = _added_tokens(model, ids, config)
    ids |= {token.content: id_ for id_, token in config.added_tokens.items() if token.content not in ids}
    first = _bos_or_eos(config.add_bos_token, "bos_token", named, ids, path)
    last = _bos_or_eos(config.add_eos_token, "eos_token", named, ids, path)

    adds_space = config.add_prefix_space
    if adds_space is None:
        adds_space = _load(data, path).normalize("a").startswith(SPACE_MARK)
    longest_first = sorted(added.values(), key=lambda token: -len(token.content))
    splitter = re.compile(f"({'|'.join(map(_pattern, longest_first))})")

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        parts = splitter.split(text)
        tokens = []
        for index, part in enumerate(parts):
            if index % 2:
                tokens.append(ids[part])
            elif plain := _text_between(parts, index, added):
                # Legacy tokenizers put a space after every added token too.
                spaced = adds_space and (index == 0 or config.legacy) and plain[0] not in (" ", SPACE_MARK)
                tokens += model.encode(" " + plain if spaced else plain)
        return [*first, *tokens, *last] if add_special_tokens else tokens

    return Vocabulary(
        ids=ids,
        special_ids=frozenset(ids[token.content] for token in added.values() if token.special),
        named_tokens=named,
        encode=encode,
        piece_bytes=lambda piece: vocabulary.fallback_bytes(piece.replace(SPACE_MARK, " ")),
        strips_first_space=adds_space,
        added_pieces=frozenset(added).union(user_defined),
    )


def _load(data: bytes, path: Path) -> sentencepiece.SentencePieceProcessor:
    model = sentencepiece.SentencePieceProcessor()
    try:
        model.load_from_serialized_proto(data)
    except (RuntimeError, OSError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged or not a SentencePiece model. {RESTORE} "
            "If it is in tiktoken's format, add the model's tokenizer.json to the folder."
        ) from error
    return model


def _added_tokens(
    model: sentencepiece.SentencePieceProcessor, ids: dict[str, int], config: TokenizerConfig
) -> dict[str, AddedToken]:
    """Return the added tokens by their text, with the control tokens, which SentencePiece never finds."""
    added = {token.content: token for token in config.added_tokens.values()}
    control = [piece for piece, id_ in ids.items() if model.is_control(id_) or model.is_unknown(id_)]
    for text in control:
        added.setdefault(text, AddedToken(text, special=True))
    for text in config.special_texts:
        if text in added or text in ids:
            added[text] = dataclasses.replace(added.get(text, AddedToken(text, True)), special=True)
    return added


def _bos_or_eos(
    wanted: bool | None, role: str, named: dict[str, str], ids: dict[str, int], path: Path
) -> list[int]:
    if wanted and named.get(role) not in ids:
        raise CheckpointError(
            f"tokenizer_config.json sets add_{role}, but its {role}, {named.get(role)!r}, is not in {path}. "
            "Correct the token, or download the files again."
        )
    return [ids[named[role]]] if wanted else []


def _pattern(token: AddedToken) -> str:
    text = re.escape(token.content)
    return rf"(?<!\w){text}(?!\w)" if token.single_word else text


def _text_between(parts: list[str], index: int, added: dict[str, AddedToken]) -> str:
    """Return the text between two added tokens, less the whitespace that they swallow."""
    text = parts[index]
    if index > 0 and added[parts[index - 1]].rstrip:
        text = text.lstrip()
    if index + 1 < len(parts) and added[parts[index + 1]].lstrip:
        text = text.rstrip()
    return text
