"""Ids, text and chat prompts against transformers'."""

import random

import pytest

from tests.text.folders import TEXTS, edit_config
from tests.tiny_tokenizers import write_byte_level_tokenizer, write_sentencepiece_tokenizer
from tpullm.text.tokenizers.tokenizer import load_tokenizer
from tpullm.weights.hub import locate

pytestmark = pytest.mark.oracle

CHAT = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": " What is <b>é</b>?\n"},
    {"role": "assistant", "content": "It is "},
]
TOOLS = [{"type": "function", "function": {"name": "look<é>", "parameters": {"z": 1, "a": None}}}]
TEMPLATE = """{{ bos_token }}{{ unk_token }}
{% set state = namespace(count=0) %}
{% for tool in tools %}
    {{ tool | tojson(indent=2) }}
{% endfor %}
{% for message in messages %}
    {% if loop.first %}{{ message.content }}{% continue %}{% endif %}
    {% generation %}
    {% set state.count = state.count + 1 %}{{ message.content | trim }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{{ state.count }} {{ documents }} {{ mood }} {{ add_generation_prompt }}
"""


def compare(folder):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    if (folder / "tokenizer.json").exists():
        # AutoTokenizer swaps in its class's own pre-tokenizer, and so loses SmolLM2's rule for digits.
        names = {name: getattr(theirs, name) for name in ("bos_token", "eos_token", "unk_token")}
        theirs = PreTrainedTokenizerFast.from_pretrained(folder, **names)
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.vocab_size == len(theirs)
    rng = random.Random(0)
    bits = [
        " ",
        " ",
        "\n",
        "the",
        "a",
        "é",
        "🙂",
        "<s>",
        "</s>",
        "<|im_end|>",
        "<|endoftext|>",
        "<tool>",
        "12",
    ]
    for text in TEXTS + ["".join(rng.choices(bits, k=6)) for _ in range(300)]:
        for flag in (True, False):
            ids = ours.encode(text, add_special_tokens=flag)
            assert ids == theirs.encode(text, add_special_tokens=flag), text
            assert ours.decode(ids, flag) == theirs.decode(ids, skip_special_tokens=flag), text
    templates = [{"chat_template": TEMPLATE, "tools": TOOLS, "mood": "calm"}] + [{}] * bool(
        theirs.chat_template
    )
    for template in templates:
        for ending in ({}, {"add_generation_prompt": True}, {"continue_final_message": True}):
            expected = theirs.apply_chat_template(CHAT, return_dict=False, **template, **ending)
            assert ours.apply_chat_template(CHAT, **template, **ending) == expected
    return theirs


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers(name):
    compare(locate(name, weights=False))


def test_byte_level(tmp_path):
    write_byte_level_tokenizer(tmp_path)
    compare(tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"legacy": True},
        {"legacy": ..., "add_bos_token": ...},
        {"add_bos_token": False, "add_eos_token": True},
        {"add_prefix_space": False},
        {
            "added_tokens_decoder": {
                380: {"content": "<|im_end|>", "special": True, "rstrip": True, "normalized": False},
                381: {"content": "<tool>", "special": False, "lstrip": True, "normalized": False},
            }
        },
    ],
    ids=str,
)
def test_sentencepiece_and_its_conversion_to_tokenizer_json(tmp_path, fields):
    write_sentencepiece_tokenizer(tmp_path)
    edit_config(tmp_path, **fields)
    compare(tmp_path).save_pretrained(tmp_path / "converted")
    compare(tmp_path / "converted")
