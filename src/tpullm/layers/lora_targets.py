"""Which of a model's matrices an adapter's names mean, and whether its factors fit them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from tpullm.base.arguments import Checks, is_array
from tpullm.layers.decoder import Decoder
from tpullm.layers.lora import EMBEDDING, HEAD, Factors, Site, parts_of, sites

Lora = dict[str, dict[str, jnp.ndarray]]
"""An adapter as users hold it: {"layers.0.self_attn.q_proj": {"A": [rank, in], "B": [out, rank]}, ...}."""

# Wrappers differ between classes and versions of transformers. A vision tower has layers too, and is not one.
_WRAPPERS = "model|language_model|text_model|transformer|gpt_neox"
_NAME = re.compile(rf"(?:(?:{_WRAPPERS})\.)*(?:(?:layers|h)\.(\d{{1,9}})\.)?(.+)")
_TABLES = {"wte": EMBEDDING, "embed_in": EMBEDDING, "embed_out": HEAD}


class Target(NamedTuple):
    """One stored matrix, or stack of them."""

    part: int
    name: str
    """Within its part."""
    label: str
    site: Site
    out_size: int

    @property
    def in_size(self) -> int:
        return self.site.origin.in_size


class Targets:
    def __init__(self, model: Decoder) -> None:
        self.sites = [sites(part) for part in parts_of(model)]
        self._num_layers = len(model.layers)
        self.by_label: dict[str, Target] = {}
        for index, part in enumerate(self.sites):
            for site in part.values():
                for name, size in site.origin.sizes:
                    label = f"layers.{index}.{name}" if index < self._num_layers else name
                    self.by_label[label] = Target(index, name, label, site, size)
        self.names = sorted({target.name for target in self.by_label.values()})

    def find(self, name: object) -> Target | None:
        if not (found := _NAME.fullmatch(str(name))):
            return None
        label = f"layers.{int(found[1])}.{found[2]}" if found[1] else found[2]
        # Mixtral's files and transformers 4 have one name for its experts, and transformers 5 another.
        old, new = ".block_sparse_moe.", ".mlp."
        labels = (_TABLES.get(label, label), label.replace(old, new), label.replace(new, old))
        return next(filter(None, map(self.by_label.get, labels)), None)

    def match(self, lora: object, check: Checks) -> list[dict[str, Factors]]:
        """Each part's factors. Their values are not looked at, so they may be tracers."""
        if not isinstance(lora, Mapping) or not lora:
            raise check.refuse("an adapter", lora, "a dict like that of engine.model.init_lora()")
        parts: list[dict[str, Factors]] = [{} for _ in self.sites]
        for name, pair in lora.items():
            if (target := self.find(name)) is None:
                raise check.error(
                    f"the adapter targets {name!r}, but only these can be adapted, in and around the "
                    f"{self._num_layers} layers of the text model: {', '.join(self.names)}"
                )
            if target.name in parts[target.part]:
                raise check.error(f"the adapter targets {name!r} twice, under different prefixes")
            parts[target.part][target.name] = checked_factors(name, pair, target, check)
        return parts

    def ending_in(self, end: str) -> list[Target]:
        """Projections come first, so that "down_proj" does not bring every expert with it."""
        found = [target for target in self.by_label.values() if f".{target.name}".endswith(f".{end}")]
        return [target for target in found if target.site.group == "projections"] or found


def checked_factors(name: str, pair: object, target: Target, check: Checks) -> Factors:
    if not isinstance(pair, Mapping) or set(pair) != {"A", "B"}:
        raise check.refuse(f"the adapter's {name!r}", pair, "a dict of the matrices 'A' and 'B'")
    for key, x in pair.items():
        if not is_array(x) or not isinstance(x.dtype, np.dtype) or not jnp.issubdtype(x.dtype, jnp.floating):
            raise check.refuse(f"{key} of the adapter's {name!r}", x, "a NumPy or JAX array of floats")
    a, b, stack = pair["A"], pair["B"], target.site.stack
    rank = b.shape[-1] if b.ndim else 0
    if not rank or (a.shape, b.shape) != ((*stack, rank, target.in_size), (*stack, target.out_size, rank)):
        each = "".join(f"{count}, " for count in stack)
        raise check.error(
            f"the adapter's {name!r} has A of shape {a.shape} and B of shape {b.shape}, but this model needs "
            f"({each}rank, {target.in_size}) and ({each}{target.out_size}, rank); it may have been made for "
            "another model"
        )
    return Factors(a, b)
