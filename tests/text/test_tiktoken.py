"""Kimi's tokenizer file. The tiktoken library, given Kimi's pattern, cuts this text into the same pieces."""

import base64
import json

import pytest

from tpullm import CheckpointError
from tpullm.text.tokenizers.tokenizer import load_tokenizer

MERGED = ["bc", "ab", "abc", " a", "aB", "'s", "c's", "12", "123", "34", "\n\n", "xyz"]
TOKENS = [
    *(bytes([byte]) for byte in range(256)),
    *map(str.encode, MERGED),
    "日".encode()[:2],
    "日".encode(),
    "a日".encode(),
]
END = len(TOKENS) + 2


def write(folder, module="tokenization_kimi", tokens=TOKENS):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    config = {
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
        "added_tokens_decoder": {END: {"content": "<|im_end|>", "special": True}},
        "eos_token": "<|im_end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_pieces_and_special_tokens(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path))
    pieces = ["xyz", " ", "abc", " a", "B", "123", "4", "a", "日", "\n\n", "c's", "<|im_end|>"]
    ids = tokenizer.encode("".join(pieces))
    assert [tokenizer.decode([id_]) for id_ in ids] == pieces
    assert (ids[-1], tokenizer.eos_token_id, tokenizer.vocab_size) == (END, END, len(TOKENS) + 256)


def test_another_models_file_or_a_damaged_one_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="how text is cut into words"):
        load_tokenizer(write(tmp_path, "tokenization_other"))
    with pytest.raises(CheckpointError, match="lacks some ranks or some single bytes"):
        load_tokenizer(write(tmp_path, tokens=TOKENS[1:]))
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs")
    with pytest.raises(CheckpointError, match="not a list of tokens"):
        load_tokenizer(tmp_path)
