"""Which of a model's matrices an adapter's names mean, and whether its factors fit them."""

import re
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from tpullm.arguments import Checks, is_array
from tpullm.layers.decoder import Decoder
from tpullm.layers.lora import Factors, origins

Lora = dict[str, dict[str, jnp.ndarray]]
"""An adapter as users hold it: {"layers.0.self_attn.q_proj": {"A": [rank, in], "B": [out, rank]}, ...}."""

# Wrappers differ between classes and versions of transformers. A vision tower has layers too, and is not one.
_NAME = re.compile(r"(?:(?:model|language_model|text_model|transformer)\.)*(?:layers|h)\.(\d{1,9})\.(.+)")


class Targets:
    def __init__(self, model: Decoder) -> None:
        self.shapes = [
            {name: (size, o.in_size) for o in origins(layer).values() for name, size in o.sizes}
            for layer in model.layers
        ]
        """For each layer, the [out, in] of each matrix by its name there."""
        self.names = sorted({name for layer in self.shapes for name in layer})

    def match(self, lora: object, check: Checks) -> list[dict[str, Factors]]:
        """Each layer's factors. Their values are not looked at, so they may be tracers."""
        if not isinstance(lora, Mapping) or not lora:
            raise check.refuse("an adapter", lora, "a dict like that of engine.model.init_lora()")
        layers: list[dict[str, Factors]] = [{} for _ in self.shapes]
        for name, pair in lora.items():
            found = _NAME.fullmatch(str(name))
            index, within = (int(found[1]), found[2]) if found else (len(layers), "")
            if index >= len(layers) or within not in self.shapes[index]:
                raise check.error(
                    f"the adapter targets {name!r}, but only these can be adapted, in the "
                    f"{len(layers)} layers of the text model: {', '.join(self.names)}"
                )
            if within in layers[index]:
                raise check.error(f"the adapter targets {name!r} twice, under different prefixes")
            layers[index][within] = _factors(name, pair, self.shapes[index][within], check)
        return layers


def _factors(name: str, pair: object, shape: tuple[int, int], check: Checks) -> Factors:
    if not isinstance(pair, Mapping) or set(pair) != {"A", "B"}:
        raise check.refuse(f"the adapter's {name!r}", pair, "a dict of the matrices 'A' and 'B'")
    for key, x in pair.items():
        if not is_array(x) or not isinstance(x.dtype, np.dtype) or not jnp.issubdtype(x.dtype, jnp.floating):
            raise check.refuse(f"{key} of the adapter's {name!r}", x, "a NumPy or JAX array of floats")
    a, b, (out_size, in_size) = pair["A"], pair["B"], shape
    if a.ndim != 2 or not len(a) or (a.shape[1], *b.shape) != (in_size, out_size, len(a)):
        raise check.error(
            f"the adapter's {name!r} has A of shape {a.shape} and B of shape {b.shape}, but this model needs "
            f"(rank, {in_size}) and ({out_size}, rank); it may have been made for another model"
        )
    return Factors(a, b)
