"""Adds a LoRA adapter to a model's tensors on their way to the disk."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from tpullm.errors import ConfigError
from tpullm.weights.names import EMBEDDING, HEAD, ModuleNames, canonical_name
from tpullm.weights.peft import Pair
from tpullm.weights.saving import NamedTensors
from tpullm.weights.weight_map import WeightMap


def merged(
    tensors: NamedTensors, weight_map: WeightMap, pairs: Mapping[str, Pair], untie_as: ModuleNames | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Add each of `pairs` to the module of that name. With `untie_as`, a tied table is written as two."""
    embedding, head = _untied_names(weight_map, untie_as) if untie_as else weight_map.tables
    by_tensor = dict(_by_tensor(pairs, weight_map, embedding, head))
    for stored, tensor in tensors:
        for name in (embedding, head) if untie_as and stored == weight_map.tied_table else (stored,):
            if name in by_tensor:
                yield name, _added(name, tensor, by_tensor[name], weight_map.is_transposed(stored))
            else:
                yield name, tensor


def _untied_names(weight_map: WeightMap, names: ModuleNames) -> tuple[str, str]:
    """A checkpoint may hold its tied table under either name."""
    table, _ = weight_map.tables
    if canonical_name(table) != f"{HEAD}.weight":
        return table, f"{names.head or HEAD}.weight"
    # The embedding lies beside the layers.
    in_layer = next(parts for path, parts in weight_map.parts.items() if path.startswith("layers."))
    body = re.split(rf"\b{names.layers}\.\d", in_layer[0].recipe.names[0])[0]
    return f"{body}{names.embedding}.weight", table


def _by_tensor(
    pairs: Mapping[str, Pair], weight_map: WeightMap, embedding: str, head: str
) -> Iterator[tuple[str, Pair]]:
    stacks = {stack.name: stack for stacks in weight_map.experts.values() for stack in stacks}
    for module, pair in pairs.items():
        if module == EMBEDDING:  # a table has a row for each input
            yield embedding, {"A": pair["B"].T, "B": pair["A"].T}
        elif module == HEAD:
            yield head, pair
        elif pair["A"].ndim == 2:
            yield f"{module}.weight", pair
        elif module in weight_map.uses:
            yield module, pair
        else:
            for name, (expert, rows) in stacks[module].separate().items():
                yield name, {"A": pair["A"][expert], "B": pair["B"][expert, rows]}


def _added(name: str, tensor: np.ndarray, pair: Pair, transposed: bool) -> np.ndarray:
    """Add in float32, and round once."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = (
            pair["A"].swapaxes(-1, -2) @ pair["B"].swapaxes(-1, -2) if transposed else pair["B"] @ pair["A"]
        )
        total = total.reshape(tensor.shape)
        total += tensor
        total = total.astype(tensor.dtype, order="C", copy=False)
    if not np.isfinite(total).all():
        raise ConfigError(
            f"with the adapter merged, {name!r} holds a number too large for {tensor.dtype}; "
            "export the adapter alone, with export_lora"
        )
    return total
