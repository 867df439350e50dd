"""Small tokenizers that can encode any text, written without the network."""

import functools
import io
import json
from pathlib import Path

BOS, EOS = "<s>", "</s>"
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{{ eos_token }}\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = [
    "the quick brown fox jumps over the lazy dog",
    "Hello world, this is a test of the tokenizer and the engine.",
    "user: what is the answer to the question? assistant: yes or no",
    '{"name": "value", "items": [1, 2, 30], "ok": true, "not": false, "none": null}',
    "café 日本語 0123456789",
]
# Each is built up by merges from its first byte. The last two begin or end inside a character.
_WORDS = [
    *(word.encode() for word in (" the", " and", " is", " of", " to", " world", " test", "Hello", "user")),
    *(word.encode() for word in ("assistant", "name", "true", "false", "null", "ing", "er", "on", "es")),
    *(word.encode() for word in ('{"', '":', '",', '"}', ' "', "],", "  ", "\n\n", "10", "00", "é", "日")),
    "🙂".encode()[:2],
    "日本".encode()[3:5],
]


def write_byte_level_tokenizer(folder: Path) -> None:
    """A tokenizer.json in GPT-2's style. BOS is 0 and is added, EOS is 1, and byte b is b + 2."""
    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = [byte for byte in range(256) if byte not in shown]
    letter = {byte: chr(byte) for byte in shown} | {byte: chr(256 + i) for i, byte in enumerate(hidden)}
    vocab = {BOS: 0, EOS: 1} | {letter[byte]: byte + 2 for byte in range(256)}
    merges = []
    for word in _WORDS:
        piece = "".join(letter[byte] for byte in word)
        for end in range(2, len(piece) + 1):
            if piece[:end] not in vocab:
                vocab[piece[:end]] = len(vocab)
                merges.append([piece[: end - 1], piece[end - 1]])
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    bos, text = {"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, **flags} for token in (BOS, EOS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {BOS: {"id": BOS, "ids": [0], "tokens": [BOS]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    _write_config(folder, tokenizer_class="PreTrainedTokenizerFast")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_sentencepiece_tokenizer(folder: Path) -> None:
    """A tokenizer.model in Llama 2's style, of 380 ids. <unk> is 0, BOS is 1 and is added, EOS is 2."""
    _write_config(
        folder, tokenizer_class="LlamaTokenizer", unk_token="<unk>", add_bos_token=True, legacy=False
    )
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model())


@functools.cache
def _sentencepiece_model() -> bytes:
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _write_config(folder: Path, **fields: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = {"bos_token": BOS, "eos_token": EOS, "chat_template": CHAT_TEMPLATE, **fields}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
