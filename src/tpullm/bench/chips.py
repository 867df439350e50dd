"""The published peak rates of each TPU, and the least time that they allow for some work."""

import math
import re
from typing import NamedTuple

from tpullm.base.arguments import config_check
from tpullm.config import GIB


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
