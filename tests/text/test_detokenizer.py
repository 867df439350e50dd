import random
from collections.abc import Sequence

import pytest

from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm.text.tokenizers.detokenizer import Detokenizer
from tpullm.text.tokenizers.tokenizer import load_tokenizer


@pytest.fixture(scope="module", params=[write_byte_level_tokenizer, write_sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param(folder)
    return load_tokenizer(folder)


def spell(tokenizer, data):
    ids = {tokenizer.token_bytes(id_): id_ for id_ in range(tokenizer.vocab_size)}
    return [ids[bytes([byte])] for byte in data]


def stream(tokenizer, prompt, ids, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("skip", [False, True])
def test_pieces_of_random_tokens_join_to_the_whole_text(tokenizer, skip):
    rng = random.Random(0)
    prompt = tokenizer.encode("Hello", add_special_tokens=False)
    for _ in range(300):
        ids = rng.choices(range(400), k=30)
        assert "Hello" + "".join(stream(tokenizer, prompt, ids, skip)) == tokenizer.decode(prompt + ids, skip)


def test_a_split_character_comes_out_whole_and_at_once(tokenizer):
    ids = spell(tokenizer, "🙂a\ufffd".encode() + b"\xe6\x97")
    assert stream(tokenizer, [], ids) == ["", "", "", "🙂", "a", "", "", "\ufffd", "", "", "\ufffd"]


def test_leading_spaces_survive(tokenizer):
    ids = tokenizer.encode(" the  world", add_special_tokens=False)
    for prompt in ([], [tokenizer.bos_token_id], tokenizer.encode("in")):
        assert "".join(stream(tokenizer, prompt, ids)) == " the  world"


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_that_ends_in_mid_character_does_not_leak(tokenizer, cut):
    emoji = "🙂".encode()
    prompt = spell(tokenizer, b"say " + emoji[:cut])
    for output, text in [
        (emoji[cut:] + b"ok", "ok"),
        ("é".encode(), "é"),
        (b"", ""),
        (emoji[cut:] + b"\x80", "\ufffd"),
    ]:
        assert "".join(stream(tokenizer, prompt, spell(tokenizer, output))) == text


def test_only_the_end_of_the_prompt_is_read(tokenizer):
    class EndlessPrompt(Sequence):
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            positions = range(len(self))[index]
            assert isinstance(positions, range) and len(positions) < 10
            return spell(tokenizer, b"a" * len(positions))

    assert stream(tokenizer, EndlessPrompt(), spell(tokenizer, b"b")) == ["b", ""]
