"""The one form that every kind of tokenizer file is read into."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

SPACE_MARK = "▁"
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")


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
