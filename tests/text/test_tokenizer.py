import json
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece

from tests.text.folders import TEXTS, edit_config, edit_json
from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm.errors import CheckpointError, RequestError
from tpullm.text.tokenizers.tokenizer import load_tokenizer


@pytest.fixture(params=[write_byte_level_tokenizer, write_sentencepiece_tokenizer])
def folder(request, tmp_path):
    request.param(tmp_path)
    return tmp_path


def test_any_text_survives_a_round_trip(folder):
    tokenizer = load_tokenizer(folder)
    assert tokenizer.vocab_size <= 384
    for text in TEXTS:
        ids = tokenizer.encode("x" + text, add_special_tokens=False)
        assert tokenizer.decode(np.array(ids)) == "x" + text
        assert tokenizer.encode("x" + text) == [tokenizer.bos_token_id, *ids]


def test_special_tokens(folder):
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.encode("a</s>b")
    assert tokenizer.eos_token_id in ids and tokenizer.eos_token_id in tokenizer.special_token_ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab"
    assert tokenizer.token_bytes(tokenizer.eos_token_id) == b"</s>"


def test_ids_without_a_token_add_nothing(folder):
    tokenizer = load_tokenizer(folder)
    assert tokenizer.token_bytes(tokenizer.vocab_size - 1)
    assert [tokenizer.token_bytes(id_) for id_ in (-1, tokenizer.vocab_size, 2**70)] == [b""] * 3


def test_what_is_not_text_is_refused(folder):
    with pytest.raises(RequestError, match=r"\\ud83d.*position 2"):
        load_tokenizer(folder).encode("ab\ud83d")
    with pytest.raises(RequestError, match="not bytes"):
        load_tokenizer(folder).encode(b"ab")


def test_tokens_that_only_the_config_adds(folder):
    size = load_tokenizer(folder).vocab_size
    added = {size: {"content": "<|end|>", "special": True}, size + 1: {"content": "<é>", "lstrip": True}}
    edit_config(folder, added_tokens_decoder=added, eos_token={"content": "<|end|>"})
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.vocab_size, tokenizer.eos_token_id) == (size + 2, size)
    assert tokenizer.encode("<|end|>  <é>", add_special_tokens=False) == [size, size + 1]
    assert tokenizer.decode([size, size + 1], skip_special_tokens=True) == "<é>"


def test_the_older_files_for_special_and_added_tokens(folder):
    size = load_tokenizer(folder).vocab_size
    (folder / "added_tokens.json").write_text(json.dumps({"<|end|>": size}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("<|end|>")[1:] == [tokenizer.eos_token_id] == [size]
    assert size in tokenizer.special_token_ids


def test_sentencepiece_itself_agrees(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    edit_config(tmp_path, add_eos_token=True)
    tokenizer = load_tokenizer(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    for text in ["x" + text for text in TEXTS if "<s>" not in text]:
        ids = reference.encode(text, add_bos=True, add_eos=True)
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == reference.decode(ids)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"legacy": False}, b" a</s>b"),
        ({"legacy": True}, b" a</s> b"),
        ({"add_prefix_space": False}, b"a</s>b"),
    ],
)
def test_where_sentencepiece_adds_spaces(tmp_path, fields, text):
    write_sentencepiece_tokenizer(tmp_path)
    edit_config(tmp_path, add_bos_token=False, **fields)
    tokenizer = load_tokenizer(tmp_path)
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("a</s>b"))) == text


def test_a_bos_to_add_that_sentencepiece_lacks(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    edit_config(tmp_path, bos_token="<start>")
    with pytest.raises(CheckpointError, match=r"add_bos_token.*<start>"):
        load_tokenizer(tmp_path)


def test_stored_truncation_and_padding_do_not_apply(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    expected = [load_tokenizer(tmp_path).encode(text) for text in TEXTS]
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 1,
        "pad_type_id": 0,
        "pad_token": "</s>",
    }
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", padding=padding, truncation=truncation)
    assert [load_tokenizer(tmp_path).encode(text) for text in TEXTS] == expected


def test_a_tokenizer_json_in_sentencepieces_style(tmp_path):
    pieces = ["<unk>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    fields = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": [["▁", "a"]],
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    tokenizer = load_tokenizer(tmp_path)
    ids = [3, 3, 4 + 0xC3, 4 + 0xA9]
    assert tokenizer.encode("a aé") == ids and tokenizer.decode(ids) == "a aé"
    assert tokenizer.token_bytes(3) == b" a" and tokenizer.bos_token_id is tokenizer.eos_token_id is None


@pytest.mark.parametrize("normalized", [True, False], ids=["Llama 1", "Llama 2"])
def test_a_special_token_needs_no_space_before_it(tmp_path, normalized):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "special": True}
    normalizers = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    vocab = {piece: id_ for id_, piece in enumerate(["</s>", "▁", *"ab</s>"])}
    fields = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "</s>", "normalized": normalized, **flags}],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"legacy": False}))
    assert load_tokenizer(tmp_path).encode("a</s>b") == [1, 2, 0, 1, 3]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True}}, "WordPiece"),
        ({"decoder": {"type": "Replace", "pattern": {"Regex": "a+"}, "content": ""}}, "Replace"),
        ({"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0}}, "Strip"),
        ({"model": ...}, "lacks 'model'"),
        ({"normalizer": {"type": "Unheard"}}, "not a usable tokenizer"),
    ],
)
def test_an_unusable_tokenizer_json_is_refused(tmp_path, fields, message):
    write_byte_level_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer.json", **fields)
    with pytest.raises(CheckpointError, match=f"tokenizer.json.*{message}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "fields",
    [{"eos_token": 2}, {"add_bos_token": "false"}, {"added_tokens_decoder": {"x": {}}}, {"chat_template": 1}],
)
def test_a_wrong_config_field_is_named(folder, fields):
    edit_config(folder, **fields)
    with pytest.raises(
        CheckpointError, match=r"tokenizer_config.json.*(eos_token|add_bos|'x'|chat_template)"
    ):
        load_tokenizer(folder)


def test_damaged_and_missing_files(folder):
    (path,) = folder.glob("tokenizer.*")
    for data in (path.read_bytes()[:1001], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match=path.name):
            load_tokenizer(folder)
    path.unlink()
    with pytest.raises(CheckpointError, match=r"neither tokenizer\.json nor tokenizer\.model"):
        load_tokenizer(folder)


def test_loading_imports_nothing_heavy(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    script = """
import sys
from tpullm.weights.hub import locate
from tpullm.text.tokenizers.tokenizer import load_tokenizer
from tpullm.text.grammar.compiler import GrammarCompiler
GrammarCompiler(load_tokenizer(locate(sys.argv[1])), 384, [1])
print(sorted({"jax", "jinja2", "llguidance", "sentencepiece", "huggingface_hub"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "[]"
