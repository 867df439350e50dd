"""Texts and edits that the tokenizer tests share."""

import json

TEXTS = [
    "",
    "Hello world",
    " leading, trailing  and   inner ",
    "  two\n\n\tlines\r\n",
    "café ﬁ 日本語 🙂👩‍👩‍👧 \x00\x7f",
    "<s>the</s> quick</s></s>\nfox <s",
    '{"name": [1, 20, 300.5]} <0x41>',
]


def edit_json(path, **fields):
    """Set fields of a JSON file, and remove those given as `...`."""
    merged = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))


def edit_config(folder, **fields):
    edit_json(folder / "tokenizer_config.json", **fields)
