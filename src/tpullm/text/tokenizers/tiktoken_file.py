"""Read Kimi's tiktoken.model, which lists tokens in the order of their merges, as a tokenizer.json."""

import base64
import dataclasses
import json
from pathlib import Path

from tpullm.base.files import RESTORE, is_present, read_json, read_text
from tpullm.errors import CheckpointError
from tpullm.text.tokenizers.config import AddedToken, TokenizerConfig
from tpullm.text.tokenizers.json_file import BYTE_OF, parse_tokenizer_json
from tpullm.text.tokenizers.vocabulary import Vocabulary

# The file does not say how text is cut into words. Code beside it does, and that is never run.
_MODULES = ("tokenization_kimi.", "tokenization_moonshot.")
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORDS = [
    r"\p{Han}+",
    *(
        rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    ),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
_RESERVED = 256
_LONGEST_TOKEN = 4096


def read_tiktoken_model(path: Path, config: TokenizerConfig) -> Vocabulary:
    settings = path.with_name("tokenizer_config.json")
    code = json.dumps(read_json(settings).get("auto_map")) if is_present(settings) else ""
    if not any(module in code for module in _MODULES):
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
        for id_ in range(len(ranks), len(ranks) + _RESERVED)
    }
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": "|".join(_WORDS)}, "behavior": "Isolated", "invert": False}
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
    letters = {byte: letter for letter, byte in BYTE_OF.items()}
    try:
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
            for token, rank in filter(None, map(str.split, read_text(path).splitlines()))
        }
    except ValueError as error:
        raise CheckpointError(f"{path} is not a list of tokens and ranks: {error}. {RESTORE}") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= BYTE_OF.keys():
        raise CheckpointError(f"{path} lacks some ranks or some single bytes. {RESTORE}")
    if max(map(len, ranks)) > _LONGEST_TOKEN:
        raise CheckpointError(f"{path} has a token of more than {_LONGEST_TOKEN} bytes. {RESTORE}")
    return ranks
