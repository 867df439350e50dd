"""The emulated backend, with the instructions of a card of each generation."""

import pytest

from tpullm.kernels.cuda.backend import CudaBackend
from tpullm.kernels.cuda.cards import GPUS


@pytest.fixture(params=["a100", "t4"])
def cuda(request):
    return CudaBackend.emulated(GPUS[request.param].card)
