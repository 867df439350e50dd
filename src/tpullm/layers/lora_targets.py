"""Which of a model's matrices an adapter's names mean, and whether its factors fit them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from tpullm.base.arguments import Checks, config_check, is_array
from tpullm.layers.decoder import Decoder
from tpullm.layers.lora import Factors, LoraSite, PartFactors, lora_sites, parts_of
from tpullm.weights.names import EMBEDDING, canonical_name
from tpullm.weights.weight_map import WeightMap

Lora = dict[str, dict[str, jnp.ndarray]]
"""An adapter as users hold it: {"layers.0.self_attn.q_proj": {"A": [rank, in], "B": [out, rank]}, ...}."""

_UP_TO_LAYER = re.compile(r"^(.*?\.)??\d+\.")
_WITHIN_EXPERTS = re.compile(r"\d+\.\w+\.weight$|\w+$")


class LoraTarget(NamedTuple):
    """One stored matrix, or stack of them."""

    part: int
    name: str
    """Within its part, such as "self_attn.q_proj"."""
    label: str
    """Its key in a `Lora`."""
    module: str
    """Its name in the checkpoint. The token tables go by their roles."""
    site_key: str
    place: int
    """Among the matrices that the site fuses."""
    site: LoraSite
    out_size: int


class Targets:
    """The matrices that can be adapted, under the names that the weight map has for them."""

    def __init__(self, model: Decoder, weight_map: WeightMap) -> None:
        self.num_layers = len(model.layers)
        self.by_label: dict[str, LoraTarget] = {}
        self._by_canonical_name: dict[str, list[LoraTarget]] = {}  # a layer may hold one module twice
        for target in _targets_in(model, weight_map):
            self.by_label[target.label] = target
            self._by_canonical_name.setdefault(canonical_name(target.label), []).append(target)
        self.names = sorted({target.name for target in self.by_label.values()})

    def find(self, name: object) -> LoraTarget | None:
        return self._by_canonical_name.get(canonical_name(str(name)), [None])[0]

    def match(self, lora: object, check: Checks) -> dict[str, Factors]:
        """Return an adapter's factors by label. Their values are not looked at, so they may be tracers."""
        if not isinstance(lora, Mapping) or not lora:
            raise check.refuse("an adapter", lora, "a dict like that of engine.model.init_lora()")
        factors = {}
        for name, pair in lora.items():
            if (target := self.find(name)) is None:
                raise check.error(
                    f"the adapter targets {name!r}, but only these can be adapted, in and around the "
                    f"{self.num_layers} layers of the text model: {', '.join(self.names)}"
                )
            if target.label in factors:
                raise check.error(f"the adapter targets {name!r} twice, under different prefixes")
            factors[target.label] = checked_factors(name, pair, target, check)
        return factors

    def by_part(self, factors: Mapping[str, Factors]) -> list[PartFactors]:
        parts: list[PartFactors] = [{} for _ in range(self.num_layers + 1)]
        for label, pair in factors.items():
            for target in self._by_canonical_name[canonical_name(label)]:
                parts[target.part].setdefault(target.site_key, {})[target.place] = pair
        return parts

    def initial(self, rank: int, seed: int, endings: object) -> dict[str, dict[str, np.ndarray]]:
        """Return an adapter that changes nothing, on the projections or on the names with these endings."""
        rng, lora = np.random.default_rng(seed), {}
        for target in self._chosen(endings):
            stack, in_size = target.site.stack, target.site.in_size
            fan_in = 1 if target.name == EMBEDDING else in_size
            lora[target.label] = {
                "A": rng.uniform(-1, 1, (*stack, rank, in_size)).astype(np.float32) / fan_in**0.5,
                "B": np.zeros((*stack, target.out_size, rank), np.float32),
            }
        return lora

    def _chosen(self, endings: object) -> list[LoraTarget]:
        if endings is None:
            groups = [_projections(self.by_label.values())]
        else:
            groups = [self._ending_in(ending) for ending in config_check.texts("targets", endings)]
        if not groups or not all(groups):
            raise config_check.refuse("targets", endings, f"the ends of some of {', '.join(self.names)}")
        labels = {target.label for group in groups for target in group}
        return [target for label, target in self.by_label.items() if label in labels]

    def _ending_in(self, ending: str) -> list[LoraTarget]:
        """Projections come first, so that "down_proj" does not bring every expert with it."""
        matches = [target for target in self.by_label.values() if f".{target.name}".endswith(f".{ending}")]
        return _projections(matches) or matches


def _projections(targets: Iterable[LoraTarget]) -> list[LoraTarget]:
    return [target for target in targets if target.site.group == "projections"]


def _targets_in(model: Decoder, weight_map: WeightMap) -> Iterator[LoraTarget]:
    for index, part in enumerate(parts_of(model)):
        is_ends = part is model.ends
        for key, site in lora_sites(part).items():
            modules = _module_names(weight_map, f"ends.{key}" if is_ends else f"layers.{index}.{key}", site)
            for place, (module, size) in enumerate(zip(modules, site.outputs.sizes.values(), strict=False)):
                # Granite stores its experts under names that say nothing of them.
                spelling = canonical_name(module) if is_ends or module.endswith(".weight") else module
                name = _UP_TO_LAYER.sub("", spelling)
                label = name if is_ends else f"layers.{index}.{name}"
                yield LoraTarget(index, name, label, module, key, place, site, size)


def _module_names(weight_map: WeightMap, path: str, site: LoraSite) -> list[str]:
    """Return the checkpoint's name for each matrix of a site. Experts go by those of their fused tensors."""
    if site.group == "ends":
        return list(site.outputs.sizes)
    tensors = weight_map.names_in(f"{path}.weight")
    if site.stack:
        if any(tensors[0] == stack.name for stacks in weight_map.experts.values() for stack in stacks):
            return tensors[:1]
        return [_WITHIN_EXPERTS.sub(name, tensors[0], 1) for name in site.outputs.sizes]
    return [name.removesuffix(".weight") for name in tensors]


def checked_factors(name: str, pair: object, target: LoraTarget, check: Checks) -> Factors:
    if not isinstance(pair, Mapping) or set(pair) != {"A", "B"}:
        raise check.refuse(f"the adapter's {name!r}", pair, "a dict of the matrices 'A' and 'B'")
    for key, x in pair.items():
        if not is_array(x) or not isinstance(x.dtype, np.dtype) or not jnp.issubdtype(x.dtype, jnp.floating):
            raise check.refuse(f"{key} of the adapter's {name!r}", x, "a NumPy or JAX array of floats")
    a, b, stack, in_size = pair["A"], pair["B"], target.site.stack, target.site.in_size
    rank = b.shape[-1] if b.ndim else 0
    if not rank or (a.shape, b.shape) != ((*stack, rank, in_size), (*stack, target.out_size, rank)):
        experts = "".join(f"{count}, " for count in stack)
        raise check.error(
            f"the adapter's {name!r} has A of shape {a.shape} and B of shape {b.shape}, but this model needs "
            f"({experts}rank, {in_size}) and ({experts}{target.out_size}, rank); it may have been made for "
            "another model"
        )
    return Factors(a, b)
