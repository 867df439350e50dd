"""The least time that a forward pass takes on a TPU, from its published peaks and layers without weights.

The roofline and the compile report both estimate from it. Importing this imports JAX.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from tpullm.base.arguments import config_check
from tpullm.batch.plan import StepPlan
from tpullm.bench.fitted import RowSpan, attention_work
from tpullm.bench.simulator import StepTime
from tpullm.config import GIB, CacheGroup, EngineConfig
from tpullm.errors import ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.sizes import WeightCost, weight_costs
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.indexing import IndexedSpec
from tpullm.layers.context import SharedKV
from tpullm.layers.sharding import TENSOR


class Chip(NamedTuple):
    """The figures are those of one JAX device, and rates are per second. A 7x chip is two devices."""

    device_kind: str
    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    """This is what a device can send to its neighbours."""
    memory: float
    """This is what the compiler lets a program use."""
    num_devices: int = 1

    def compute_seconds(self, flops: float, num_bytes: float) -> float:
        """Arithmetic and memory traffic overlap, so the work takes the longer of the two."""
        return max(flops / self.flops, num_bytes / self.memory_bandwidth)


CHIPS = {
    "v5e": Chip("TPU v5 lite", 197e12, 820e9, 200e9, 15.75 * GIB),
    "v5p": Chip("TPU v5", 459e12, 2765e9, 600e9, 95 * GIB),
    "v6e": Chip("TPU v6 lite", 918e12, 1640e9, 400e9, 31.25 * GIB),
    "tpu7x": Chip("TPU7x", 1155e12, 3700e9, 300e9, 94.75 * GIB, num_devices=2),
}


def read_topology(tpu: object) -> tuple[Chip, int]:
    """Return the chip of a slice such as "v6e:2x4", and the slice's number of devices."""
    match = re.fullmatch(r"(\w+):([1-9]\d?(?:x[1-9]\d?){0,2})", tpu) if isinstance(tpu, str) else None
    if not match or match[1] not in CHIPS:
        raise config_check.refuse("tpu", tpu, f"a topology such as 'v6e:2x4', of {', '.join(CHIPS)}")
    chip = CHIPS[match[1]]
    return chip, chip.num_devices * math.prod(map(int, match[2].split("x")))


def bytes_sent(operation: str, num_bytes: float, num_devices: int) -> float:
    """In a collective a device sends all but its own share of the array, and in an all-reduce twice."""
    return (1 - 1 / num_devices) * num_bytes * (2 if operation == "all-reduce" else 1)


class Cost(NamedTuple):
    flops: float
    num_bytes: float


class AttentionCost(NamedTuple):
    """The cost of all the layers that have one `AttentionSpec`."""

    group: CacheGroup
    flops_per_pair: int
    bytes_per_key: int
    top_k: int | None = None
    """A query reads only this many keys, if an indexer selects them."""

    @classmethod
    def of(cls, spec: AttentionSpec, num_layers: int, itemsize: int) -> list["AttentionCost"]:
        """Return the cost of attention, and then that of any indexer, which scores every key."""
        flops = num_layers * 2 * spec.num_heads * (spec.head_dim + spec.value_dim)
        num_bytes = num_layers * spec.num_kv_heads * spec.stored_parts * spec.head_dim * itemsize
        group = CacheGroup(spec.window, spec.chunk)
        if not isinstance(spec, IndexedSpec):
            return [cls(group, flops, num_bytes)]
        index_size = num_layers * spec.index_dim
        indexer = cls(group, 2 * spec.index_heads * index_size, index_size * itemsize)
        return [cls(group, flops, num_bytes, spec.top_k), indexer]

    def of_rows(self, rows: Sequence[RowSpan]) -> Cost:
        if self.top_k is None:
            num_keys, num_pairs = attention_work(rows, self.group)
        else:  # at best, all of a row's queries select the same keys
            seen = [np.arange(start + 1, start + length + 1).clip(max=self.top_k) for start, length in rows]
            num_keys, num_pairs = sum(int(row[-1]) for row in seen), sum(int(row.sum()) for row in seen)
        return Cost(self.flops_per_pair * num_pairs, self.bytes_per_key * num_keys)


@dataclass(frozen=True)
class CostModel:
    token_weights: Sequence[WeightCost]
    logits_weights: Sequence[WeightCost]
    """The last feed-forward and the head run only for the tokens whose logits are wanted."""
    attention: Sequence[AttentionCost]
    state_bytes: int
    """This is the size of one sample's recurrent state."""
    reduced_bytes: int
    """Each token puts this much through all-reduces."""

    @classmethod
    def of(cls, setup: ModelSetup) -> "CostModel":
        model = setup.shapes
        *inner_layers, last_layer = model.layers
        caches = (layer.cache_spec for layer in model.layers)
        specs = Counter(cache.spec if isinstance(cache, SharedKV) else cache for cache in caches)
        attention = [
            cost
            for spec, num_layers in specs.items()
            if isinstance(spec, AttentionSpec)
            for cost in AttentionCost.of(spec, num_layers, setup.kv_dtype.itemsize)
        ]
        return cls(
            weight_costs(*inner_layers, last_layer.mixer),
            weight_costs(last_layer.feed_forward, model.ends.head or model.ends.embedding),
            attention,
            setup.layout.slot_bytes,
            reduced_bytes=2 * len(model.layers) * model.hidden_size * 4,  # two float32 residuals a layer
        )

    def pass_costs(self, rows: Sequence[RowSpan], num_tokens: int, num_logits: int) -> list[Cost]:
        """Return the cost of each part of a pass. `num_tokens` may count padding."""
        costs = [Cost(part.flops(num_tokens), part.bytes_read(num_tokens)) for part in self.token_weights]
        costs += [Cost(part.flops(num_logits), part.bytes_read(num_logits)) for part in self.logits_weights]
        costs += [part.of_rows(rows) for part in self.attention]
        # A token takes three multiply-adds for each float32 of a state, which its row reads and writes.
        costs.append(Cost(6 * self.state_bytes / 4 * num_tokens, 2 * self.state_bytes * len(rows)))
        return costs


@dataclass(frozen=True, repr=False)
class Roofline(StepTime):
    """A step time in which the parts of a pass run one after another, each at the chip's peak."""

    chip: Chip
    num_devices: int
    model: CostModel

    def __call__(self, plan: StepPlan) -> float:
        return sum(map(self._pass_seconds, plan.passes()))

    def _pass_seconds(self, plan: StepPlan) -> float:
        rows = [(row.start, len(row.token_ids)) for row in plan.rows]
        num_tokens = self.limits.padded(plan.num_tokens)
        costs = self.model.pass_costs(rows, num_tokens, sum([row.num_logits for row in plan.rows]))
        sent = bytes_sent("all-reduce", self.model.reduced_bytes * num_tokens, self.num_devices)
        return sum([self.chip.compute_seconds(*cost) for cost in costs]) + sent / self.chip.link_bandwidth

    def __repr__(self) -> str:
        return f"Roofline({self.basis})"


def slice_config(tpu: str, num_devices: int, options: Mapping[str, Any]) -> EngineConfig:
    """Check an engine's options for a slice. Unless they say otherwise, the model spans all its devices."""
    config = EngineConfig(**{"tensor_parallel_size": num_devices, **options})
    if config.tensor_parallel_size > num_devices:
        size = config.tensor_parallel_size
        raise ConfigError(f"tensor_parallel_size={size}, but {tpu} has {num_devices} devices")
    return config


def abstract_mesh(chip: Chip, size: int) -> Any:
    """Return a stand-in for a `Mesh`, for which a model can be built and lowered without libtpu."""
    device = AbstractDevice(chip.device_kind, 1, "tpu")
    return AbstractMesh((size,), (TENSOR,), (AxisType.Auto,), abstract_device=device)
