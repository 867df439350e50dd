"""The CUDA backend as the kernels' tests run it: on the GPU if they have one, and otherwise emulated."""

import jax

from tpullm.kernels.cuda.backend import CudaBackend
from tpullm.kernels.cuda.cards import GPUS, Card


def small_card(gpu="a100"):
    """It has this product's instructions and tiles, as far as a card that is present allows."""
    wanted, present = GPUS[gpu].card, Card.of(jax.devices()[0])
    if present is None:
        return CudaBackend.emulated(wanted)
    capability = min(wanted.capability, present.capability)
    card = Card(capability, present.num_sms, min(wanted.shared_bytes, present.shared_bytes))
    return CudaBackend.of(card).splitting_finely()
