"""Which tokens are scored, for texts and ids."""

import math
from types import SimpleNamespace

import pytest

from tests.text.folders import edit_config
from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm import Engine
from tpullm.engine.drivers.scoring import token_pair
from tpullm.errors import RequestError
from tpullm.text.tokenizers.tokenizer import load_tokenizer


@pytest.fixture(params=["byte level", "sentencepiece", "adds an EOS"])
def folder(request, tmp_path):
    (write_byte_level_tokenizer if request.param == "byte level" else write_sentencepiece_tokenizer)(tmp_path)
    edit_config(tmp_path, add_eos_token=request.param == "adds an EOS")
    return tmp_path


def pair(tokenizer, context, continuation):
    model = SimpleNamespace(tokenizer=tokenizer, vocabulary=SimpleNamespace(size=tokenizer.vocab_size))
    return token_pair(model, context, continuation)


def spelt(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids))


def test_all_of_a_continuation_is_scored_wherever_a_text_is_cut(folder):
    tokenizer, text = load_tokenizer(folder), "Hello world, the  testing café\n\nis 100 日本"
    whole = (tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False))
    for cut in range(len(text)):
        before, after = pair(tokenizer, text[:cut], text[cut:])
        assert before + after == whole
        assert spelt(tokenizer, after).endswith(text[cut:].encode())
        assert len(spelt(tokenizer, after[1:])) < len(text[len(text[:cut].rstrip()) :].encode()) or not cut


def test_a_chat_templates_bos_is_not_doubled(folder):
    tokenizer, messages = load_tokenizer(folder), [{"role": "user", "content": "Hello"}]
    text, ids = (
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=flag)
        for flag in (False, True)
    )
    assert pair(tokenizer, text, " yes")[0] == pair(tokenizer, text, [5])[0] == tuple(ids)


@pytest.mark.parametrize("text", ["ing", " world", "\nthe"])
def test_text_after_ids_gains_no_space(folder, text):
    tokenizer = load_tokenizer(folder)
    context = tokenizer.encode("the test", add_special_tokens=False)
    assert spelt(tokenizer, pair(tokenizer, context, text)[1]) == text.encode()


def test_a_continuation_that_has_no_tokens_is_refused(folder):
    added = {load_tokenizer(folder).vocab_size: {"content": "<|end|>", "special": True, "rstrip": True}}
    edit_config(folder, added_tokens_decoder=added)
    with pytest.raises(RequestError, match="drops the continuation"):
        pair(load_tokenizer(folder), "a<|end|>", " ")


def test_a_continuation_is_scored_under_an_edit(tiny_llama):
    engine = Engine(tiny_llama, max_num_batched_tokens=8)
    (plain,) = engine.loglikelihood([5, 6], [7, 8])
    (blank,) = engine.loglikelihood([5, 6], [7, 8], edit={"final_norm": lambda x: 0 * x})
    assert blank.logprobs[0] == pytest.approx(blank.logprobs[1]) != plain.logprobs[1]
    assert blank.logprobs[0] == pytest.approx(-math.log(engine.vocab_size), abs=1e-4)
