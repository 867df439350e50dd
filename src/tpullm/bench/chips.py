"""What is published of each TPU, and how a slice of them is written."""

import math
import re
from typing import NamedTuple

from tpullm.base.arguments import config_check
from tpullm.config import GIB


class Device(NamedTuple):
    """Rates are a second. A 7x chip is two devices, each with half of everything."""

    flops: float
    memory_bandwidth: float
    link_bandwidth: float
    """What it can send to its neighbours."""
    memory: float
    """What the compiler lets a program use."""
    per_chip: int = 1


DEVICES = {
    "v5e": Device(197e12, 820e9, 200e9, 15.75 * GIB),
    "v5p": Device(459e12, 2765e9, 600e9, 95 * GIB),
    "v6e": Device(918e12, 1640e9, 400e9, 31.25 * GIB),
    "tpu7x": Device(1155e12, 3700e9, 300e9, 94.75 * GIB, 2),
}
KINDS = {"v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}
"""As `jax.Device.device_kind` has them."""


def read_topology(tpu: object) -> tuple[str, int]:
    """The chip's name, and the number of devices."""
    match = re.fullmatch(r"(\w+):([1-9]\d?(?:x[1-9]\d?){0,2})", tpu) if isinstance(tpu, str) else None
    if not match or match[1] not in DEVICES:
        raise config_check.refuse("tpu", tpu, f"a topology such as 'v6e:2x4', of {', '.join(DEVICES)}")
    return match[1], DEVICES[match[1]].per_chip * math.prod(map(int, match[2].split("x")))
