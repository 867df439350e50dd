"""Cut and pad token ids, and put them in the form that transformers' tokenizers return."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError

_ARRAY_MODULES = {"np": "numpy", "jax": "jax.numpy"}
_SIDES = ["left", "right"]


class BatchEncoding(dict[str, Any]):
    """A dict of `input_ids` and `attention_mask`, which are also its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"an encoding has no {name!r}; it is a dict of {list(self)}")
        return self[name]


def encoding_of(
    rows: Sequence[list[int]], masks: Sequence[list[int]], is_batch: bool, return_tensors: object
) -> BatchEncoding:
    """Return lists, or arrays. An array has an axis of texts even for one text."""
    check.choice("return_tensors", return_tensors, [None, *_ARRAY_MODULES])
    fields = {"input_ids": rows, "attention_mask": masks}
    if return_tensors is None:
        return BatchEncoding({name: value if is_batch else value[0] for name, value in fields.items()})
    if len(lengths := set(map(len, rows))) > 1:
        raise RequestError(
            f"texts of {min(lengths)} to {max(lengths)} tokens do not make an array; pass padding=True, "
            "and truncation=True if there is a max_length"
        )
    as_array = importlib.import_module(_ARRAY_MODULES[str(return_tensors)]).asarray
    return BatchEncoding({name: as_array(np.array(value, int)) for name, value in fields.items()})


def truncated(ids: list[int], length: int, side: str, num_before: int, num_after: int) -> list[int]:
    """Cut a text's ids to `length`, but keep the special tokens that were put before and after it."""
    check.choice("truncation_side", side, _SIDES)
    room = check.integer("max_length", length, num_before + num_after) - num_before - num_after
    if len(ids) <= length:
        return ids
    head = num_before + room if side == "right" else num_before
    return ids[:head] + ids[len(ids) - (length - head) :]


def padded(row: list[int], length: int, side: str, filler: int) -> list[int]:
    check.choice("padding_side", side, _SIDES)
    padding = [filler] * (length - len(row))
    return row + padding if side == "right" else padding + row
