"""What scripts call on transformers' tokenizers, against those."""

import itertools

import jax
import numpy as np
import pytest

from tests.text.folders import TEXTS, edit_config
from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm import RequestError
from tpullm.text.tokenizers.tokenizer import load_tokenizer
from tpullm.weights.hub import locate

PLAIN_TEXTS = ["", "Hello world", "the quick fox, in a café 🙂", "<s>the</s>"]
ROLES = [f"{role}_token{end}" for role in ("bos", "eos", "unk", "pad") for end in ("", "_id")]


def compare(folder, texts):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for name in (*ROLES, "padding_side", "truncation_side", "chat_template"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert (len(ours), ours.get_vocab()) == (len(theirs), theirs.get_vocab())
    assert set(ours.all_special_tokens) >= set(theirs.all_special_tokens)
    calls = [
        {},
        {"max_length": 5},
        {"truncation": True},
        {"padding": True, "return_tensors": "np"},
        {"padding": "longest", "pad_to_multiple_of": 8, "return_attention_mask": False},
        {"padding": True, "truncation": True, "max_length": 4, "padding_side": "left"},
        {"padding": "max_length", "max_length": 7},
        {"padding": "max_length", "truncation": "longest_first", "max_length": 7, "return_tensors": "np"},
    ]
    for side, special, call in itertools.product(("left", "right"), (True, False), calls):
        for tokenizer in (ours, theirs):
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            tokenizer.padding_side = tokenizer.truncation_side = side
        options = call | {"add_special_tokens": special}
        for text in (texts, texts[2]):
            np.testing.assert_equal(dict(ours(text, **options)), dict(theirs(text, **options)), str(options))
        np.testing.assert_equal(ours.encode(texts[2], **options), theirs.encode(texts[2], **options))
    batch = ours(texts, padding=True, return_tensors="np").input_ids
    for skip in (False, True):
        assert ours.batch_decode(batch, skip) == theirs.batch_decode(batch, skip)
        assert ours.convert_ids_to_tokens(batch[1], skip) == theirs.convert_ids_to_tokens(batch[1], skip)
    assert ours.decode(batch[2, 1]) == theirs.decode(batch[2, 1])
    assert ours.convert_ids_to_tokens(9) == theirs.convert_ids_to_tokens(9)
    for text in texts:
        tokens = ours.tokenize(text)
        assert tokens == theirs.tokenize(text)
        assert ours.convert_tokens_to_string(tokens) == theirs.convert_tokens_to_string(tokens)
        tokens.append("no such token")
        assert ours.convert_tokens_to_ids(tokens) == theirs.convert_tokens_to_ids(tokens)


@pytest.mark.oracle
def test_sentencepiece_with_a_token_at_each_end(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    edit_config(tmp_path, add_eos_token=True, model_max_length=6)
    compare(tmp_path, PLAIN_TEXTS)


@pytest.mark.oracle
@pytest.mark.hub
@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"]
)
def test_real_tokenizers(name):
    compare(locate(name, weights=False), [*TEXTS[:-1], "a<|endoftext|>"])


@pytest.fixture
def tokenizer(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    return load_tokenizer(tmp_path)


def test_jax_arrays_go_out_and_come_back(tokenizer):
    tokenizer.pad_token_id = tokenizer.eos_token_id
    batch = tokenizer(["1", "123"], padding=True, return_tensors="jax")
    assert isinstance(batch.input_ids, jax.Array) and batch.attention_mask.tolist() == [[1, 1, 0, 0], [1] * 4]
    assert tokenizer.batch_decode(batch["input_ids"]) == ["<s>1</s></s>", "<s>123"]
    with pytest.raises(RequestError, match="batch_decode"):
        tokenizer.decode(batch.input_ids)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"return_tensors": "pt"}, "return_tensors must be"),
        ({"return_tensors": "np"}, "pass padding=True"),
        ({"padding": True}, "set tokenizer.pad_token"),
        ({"truncation": "only_second"}, "truncation"),
        ({"max_length": 0}, "max_length must be"),
        ({"return_offsets_mapping": True}, "return_offsets_mapping.*token_bytes"),
        ({"return_token_type_ids": True}, "return_token_type_ids"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tokenizer, options, reason):
    with pytest.raises(RequestError, match=reason):
        tokenizer(["1", "123"], **options)
