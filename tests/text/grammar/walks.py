"""Walk through a grammar's masks as a sampler would."""

import random

import numpy as np

from tpullm.text.grammar.compiler import GrammarCompiler
from tpullm.text.tokenizers.detokenizer import Detokenizer
from tpullm.text.tokenizers.tokenizer import load_tokenizer


class Model:
    """A vocabulary padded past the tokenizer's, with a second EOS that is an ordinary token."""

    def __init__(self, folder, vocab_size=416):
        self.tokenizer = tokenizer = load_tokenizer(folder)
        self.vocab_size = vocab_size
        tokens = [tokenizer.token_bytes(id_) for id_ in range(vocab_size)]
        self.eos = [tokenizer.eos_token_id, tokens.index(b" the")]
        self.compile = GrammarCompiler(tokenizer, vocab_size, self.eos).compile
        self.byte_ids = {data[0]: id_ for id_, data in enumerate(tokens) if len(data) == 1}
        # Walks lean towards tokens that close something, or few would finish.
        self.weights = np.array([30.0 if data in (b'"', b"}", b"]", b",", b"@") else 1.0 for data in tokens])
        self.weights[self.eos] = 10.0

    def spell(self, text):
        return [self.byte_ids[byte] for byte in text.encode()]

    def accepts(self, grammar, text):
        return bool(self.accepted(grammar, [text]))

    def accepted(self, grammar, texts):
        matcher = grammar.start()
        spelt = ((text, [*self.spell(text), self.eos[0]]) for text in texts)
        return [text for text, ids in spelt if matcher.accepted_prefix(ids) == len(ids)]

    def walk(self, grammar, rng, limit=300):
        """The text of a random path through the masks, or None if it did not end in time."""
        matcher, text = grammar.start(), ""
        detokenizer = Detokenizer(self.tokenizer, self.tokenizer.encode("Hello"), skip_special_tokens=True)
        for _ in range(limit):
            ids = allowed(matcher)
            assert ids, (text, matcher.error())
            assert set(self.eos) & set(ids) == (set(self.eos) if matcher.is_complete() else set())
            (token_id,) = rng.choices(ids, self.weights[ids].tolist())
            assert matcher.advance(token_id)
            if token_id in self.eos:
                return text + detokenizer.flush()
            text += detokenizer.push(token_id)
        return None

    def texts(self, grammar, count=20):
        rng = random.Random(0)
        texts = [text for _ in range(count) if (text := self.walk(grammar, rng)) is not None]
        assert len(texts) >= count / 2
        return texts


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()
