"""MOVED."""

from tpullm.text.tokenizers.tokenizer import Detokenizer  # noqa: F401
