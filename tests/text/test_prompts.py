import pytest

from tpullm import Engine, RequestError
from tpullm.testing import ToyModel
from tpullm.text.tokenizers.tokenizer import Tokenizer

CALLS = {
    "generate": lambda engine, text: engine.generate(text),
    "context": lambda engine, text: engine.loglikelihood(text, "a"),
    "continuation": lambda engine, text: engine.loglikelihood("a", text),
    "chat": lambda engine, text: engine.chat(
        [{"role": "user", "content": text}], chat_template="{{ messages[0].content }}"
    ),
}


@pytest.fixture
def engine():
    return Engine(ToyModel(vocab_size=10, letters=True), max_model_len=64, num_blocks=8)


@pytest.mark.parametrize("call", CALLS)
def test_a_huge_text_is_refused_from_its_start(engine, call, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer,
        "encode",
        lambda self, text, *a, **k: lengths.append(len(text)) or encode(self, text, *a, **k),
    )
    with pytest.raises(RequestError, match=r"2,000,000 characters.*max_model_len=64"):
        CALLS[call](engine, "ab" * 10**6)
    assert sum(lengths) < 100_000


def test_a_long_text_of_few_tokens_is_taken(engine):
    (output,) = engine.generate("a" + " " * 100_000 + "b")  # The toy has no token for a space.
    assert output.prompt_token_ids == [0, 1]
