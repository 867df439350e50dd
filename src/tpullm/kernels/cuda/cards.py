"""What the kernels need to know of an NVIDIA card, and the published figures of some."""

from dataclasses import dataclass
from typing import Any, NamedTuple

OLDEST_CAPABILITY = 75
"""The T4's. Earlier tensor cores lay out their operands in another way."""


@dataclass(frozen=True)
class Card:
    capability: int
    """Its compute capability times ten, such as 90 for an H100."""
    num_sms: int
    shared_bytes: int
    """The most shared memory that a thread block may ask for."""

    @classmethod
    def of(cls, device: Any) -> "Card | None":
        """Describe a `jax.Device`, or return None if it is no NVIDIA card. AMD's have names like "gfx942"."""
        if device.platform != "gpu" or not device.compute_capability[0].isdigit():
            return None
        major, minor = device.compute_capability.split(".")
        return cls(10 * int(major) + int(minor), device.core_count, device.shared_memory_per_block_optin)

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def has_group_products(self) -> bool:
        """Whether full speed takes products by groups of warps, which cuBLAS has and the kernels lack."""
        return 90 <= self.capability < 120

    @property
    def has_async_copies(self) -> bool:
        return self.capability >= 80


class Gpu(NamedTuple):
    """A product, as its maker describes it."""

    device_kind: str
    card: Card
    memory_gib: int
    bandwidth: float
    """In bytes a second."""
    threads_per_sm: int
    l2_mib: int
    clock_ghz: float


GPUS = {
    "t4": Gpu("Tesla T4", Card(75, 40, 65536), 15, 320e9, 1024, 4, 1.59),
    "a100": Gpu("NVIDIA A100-SXM4-40GB", Card(80, 108, 166912), 40, 1555e9, 2048, 40, 1.41),
    "l4": Gpu("NVIDIA L4", Card(89, 58, 101376), 22, 300e9, 1536, 48, 2.04),
    "4090": Gpu("NVIDIA GeForce RTX 4090", Card(89, 128, 101376), 24, 1008e9, 1536, 72, 2.52),
    "h100": Gpu("NVIDIA H100 80GB HBM3", Card(90, 132, 232448), 79, 3352e9, 2048, 50, 1.98),
    "b200": Gpu("NVIDIA B200", Card(100, 148, 232448), 178, 7672e9, 2048, 126, 1.96),
}
