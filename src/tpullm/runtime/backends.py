"""The attention back ends by name."""

import jax

from tpullm.arguments import config_check
from tpullm.kernels.contract import AttentionBackend
from tpullm.kernels.reference import ReferenceAttention
from tpullm.kernels.xla import XlaAttention
from tpullm.runtime.platform import platform_of


def choose_backend(wanted: object, device: jax.Device) -> AttentionBackend:
    if isinstance(wanted, AttentionBackend) and not isinstance(wanted, type):
        return wanted
    config_check.choice(
        "attention_backend, unless it is a back-end object,", wanted, ["auto", "pallas", "xla", "reference"]
    )
    match platform_of(device).attention_backend if wanted == "auto" else wanted:
        case "pallas":  # importing Pallas takes time, so only its users wait for it
            from tpullm.kernels.pallas import PallasAttention

            if device.platform == "tpu":
                return PallasAttention(interpret=False, device_kind=device.device_kind)
            return PallasAttention(interpret=True)
        case "xla":
            return XlaAttention()
    return ReferenceAttention()
