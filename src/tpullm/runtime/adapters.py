"""The device's slots for LoRA adapters. Their shapes never change, so no adapter compiles anything."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.adapters import Adapter
from tpullm.arguments import Checks, config_check
from tpullm.checkpoints.peft import read_peft
from tpullm.errors import CheckpointError, ConfigError, ExecutorError
from tpullm.layers.decoder import Decoder
from tpullm.layers.linear import Origin
from tpullm.layers.lora import Deltas, Factors, delta_types, fused, origins
from tpullm.layers.lora_targets import Targets
from tpullm.runtime.programs import Compiler

Layers = Sequence[Mapping[str, Factors]]
"""An `Adapter`'s weights: each layer's factors by name, on the host."""


@dataclass(frozen=True)
class _Contents:
    """It is replaced in one assignment and nothing is donated, so an interrupt cannot tear it."""

    deltas: list[tuple[Deltas, Deltas]]
    slots: Mapping[bytes, int]
    """By adapter key, the least recently used first."""


class AdapterSlots:
    def __init__(self, model: Decoder, compiler: Compiler, count: int, max_rank: int) -> None:
        self._count, self._max_rank, self._targets = count, max_rank, Targets(model)
        self._origins = [(origins(layer.mixer), origins(layer.feed_forward)) for layer in model.layers]
        self._writer = cache(lambda sharding: jax.jit(_with_slot, out_shardings=sharding))
        abstract = isinstance(jax.tree.leaves(model)[0], jax.ShapeDtypeStruct)

        def empty(origin: Origin) -> object:
            types = delta_types(origin, count, max_rank, compiler.mesh)
            return types if abstract else jax.tree.map(lambda t: jnp.zeros_like(t, device=t.sharding), types)

        self._contents = _Contents(jax.tree.map(empty, self._origins), {})

    @property
    def deltas(self) -> list[tuple[Deltas, Deltas]]:
        """For each layer, its mixer's and its feed-forward's. A change makes a new list."""
        return self._contents.deltas

    def read(self, source: object) -> Adapter:
        """From a PEFT folder or a pytree. The result holds copies, and nothing on the device changes."""
        check = config_check
        if isinstance(source, (str, os.PathLike)):
            source, check = read_peft(Path(os.path.expanduser(source))), Checks(CheckpointError)
        layers, digest = self._targets.match(source, check), hashlib.sha256()
        for index, layer in enumerate(layers):
            for name in sorted(layer):
                with np.errstate(over="ignore"):
                    a, b = (np.array(matrix, np.float32, order="C") for matrix in layer[name])
                label = f"layers.{index}.{name}"
                if len(a) > self._max_rank:
                    raise ConfigError(
                        f"the adapter has rank {len(a)} at {label!r}, above max_lora_rank={self._max_rank}; "
                        "raise that in Engine(...)"
                    )
                if not (np.isfinite(a).all() and np.isfinite(b).all()):
                    raise check.error(f"the adapter's {label!r} holds NaN or infinity")
                for part in (f"{label} {len(a)} ".encode(), a.data, b.data):
                    digest.update(part)
                layer[name] = Factors(a, b)
        return Adapter(digest.digest(), layers)

    def load(self, adapters: Sequence[Adapter]) -> list[int]:
        """Each one's slot. Those that are not resident take the place of the least recently used."""
        wanted = {adapter.key: adapter for adapter in adapters}
        if len(wanted) > self._count:
            raise ExecutorError(f"a step has {len(wanted)} adapters, and max_loras is {self._count}")
        deltas, held = self._contents.deltas, self._contents.slots
        others = {key: slot for key, slot in held.items() if key not in wanted}
        free = [slot for slot in range(self._count) if slot not in held.values()]
        slots = {}
        for key, adapter in wanted.items():
            if key in held:
                slots[key] = held[key]
            else:
                slots[key] = free.pop(0) if free else others.pop(next(iter(others)))
                deltas = self._written(deltas, slots[key], cast(Layers, adapter.weights))
        self._contents = _Contents(deltas, others | slots)
        return [slots[adapter.key] for adapter in adapters]

    def warmup(self) -> None:
        self._written(self.deltas, 0, [{}] * len(self._origins))

    def _written(
        self, deltas: list[tuple[Deltas, Deltas]], slot: int, layers: Layers
    ) -> list[tuple[Deltas, Deltas]]:
        def write(stack: Array, values: np.ndarray) -> Array:
            return self._writer(stack.sharding)(stack, values, np.int32(slot))

        def layer(stacks: tuple[Deltas, Deltas], sources: object, factors: Mapping[str, Factors]) -> tuple:
            values = jax.tree.map(lambda origin: fused(origin, factors, self._max_rank, np), sources)
            return jax.tree.map(write, stacks, values)

        # A failure on the device must come before the result is kept.
        return jax.block_until_ready(list(map(layer, deltas, self._origins, layers)))


def _with_slot(
    stack: Float[Array, "slots *shape"], values: Float[Array, "1 *shape"], slot: Int[Array, ""]
) -> Float[Array, "slots *shape"]:
    return jax.lax.dynamic_update_slice_in_dim(stack, values, slot, 0)
