"""The backend, with the instructions of a card of each generation."""

import pytest

from tests.kernels.cuda.small_card import small_card


@pytest.fixture(params=["a100", "t4"])
def cuda(request):
    return small_card(request.param)
