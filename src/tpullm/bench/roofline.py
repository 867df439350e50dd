"""An estimate of a step's time on a TPU slice, from the chips' published peaks. Nothing is measured."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tpullm.base.arguments import config_check as check
from tpullm.batch.plan import StepPlan
from tpullm.bench.chips import DEVICES, Device, read_topology
from tpullm.bench.simulator import StepTime
from tpullm.config import GIB, EngineConfig, Limits
from tpullm.errors import ConfigError

if TYPE_CHECKING:
    from tpullm.bench.model_costs import ModelCosts, WeightCost


MODEL_OPTIONS = (
    "revision",
    "hf_overrides",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "tensor_parallel_size",
)


@dataclass(frozen=True, repr=False)
class Roofline(StepTime):
    """Each part of a step takes the longer of its arithmetic and its memory traffic, one after another."""

    limits: Limits
    tpu: str
    device: Device
    num_devices: int
    model: "ModelCosts"

    @property
    def basis(self) -> str:
        return f"ESTIMATE from the peak rates of {self.num_devices} devices of {self.tpu}; not measured"

    def __call__(self, plan: StepPlan) -> float:
        return sum(map(self._one_pass, plan.passes()))

    def _one_pass(self, plan: StepPlan) -> float:
        model, spans = self.model, [(row.start, len(row.token_ids)) for row in plan.rows]
        tokens = self.limits.padded(sum([n for _, n in spans]))
        seconds = self._products(model.head, sum([row.num_logits for row in plan.rows]))
        seconds += sum(self._products(weights, tokens) for weights in model.layers)
        for kind in model.attention:
            seen = (
                [(start - kind.group.first_visible(start), n) for start, n in spans]
                if kind.group.reach
                else spans
            )
            pairs = sum([n * past + n * (n + 1) // 2 for past, n in seen])
            seconds += self._longer(kind.flops_per_pair * pairs, kind.bytes_per_key * sum(map(sum, seen)))
        # Each token takes three multiply-adds for each number of a state, which its row reads and writes.
        seconds += self._longer(6 * model.slot_bytes / 4 * tokens, 2 * model.slot_bytes * len(spans))
        # In an all-reduce, a device sends all but its own share of the array twice.
        sent = 2 * (1 - 1 / self.num_devices) * model.reduced_bytes * tokens
        return seconds + sent / self.device.link_bandwidth

    def __repr__(self) -> str:
        return f"Roofline({self.basis})"

    def _products(self, weights: "WeightCost", tokens: int) -> float:
        touched = 1 - (1 - weights.share) ** tokens
        return self._longer(2 * weights.num_items * weights.share * tokens, weights.num_bytes * touched)

    def _longer(self, flops: float, num_bytes: float) -> float:
        return max(flops / self.device.flops, num_bytes / self.device.memory_bandwidth)


def roofline(model: str | os.PathLike[str], tpu: str, **options: Any) -> Roofline:
    """A step-time model of `model` on a topology such as "v6e:2x4", from config.json alone.

    `options` are those of `Engine` that decide the weights and the cache. The model is split over all the
    devices unless `tensor_parallel_size` says otherwise, and the KV pool takes the memory that is left.
    """
    chip, count = read_topology(tpu)
    if not isinstance(model, (str, os.PathLike)):
        raise check.refuse("model", model, "a hub id or a folder")
    check.names("roofline", options, MODEL_OPTIONS, {})
    device = DEVICES[chip]
    config = EngineConfig(**{"tensor_parallel_size": count, **options})
    if config.tensor_parallel_size > count:
        raise ConfigError(
            f"tensor_parallel_size={config.tensor_parallel_size}, but {tpu} has {count} devices"
        )
    from tpullm.bench.model_costs import model_costs  # this imports JAX, which the simulator does without

    costs = model_costs(model, config)
    limits = costs.limits_in(int(0.9 * device.memory - costs.weight_bytes))  # as the engine sizes them
    if limits.num_blocks <= 0 or not limits.capacity:
        raise ConfigError(
            f"the weights take {costs.weight_bytes / GIB:.1f} GiB a device, which leaves no room for KV in "
            f"{device.memory / GIB:.1f} GiB; use quantization or a larger slice"
        )
    return Roofline(limits, tpu, device, config.tensor_parallel_size, costs)
