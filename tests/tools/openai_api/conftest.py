import warnings

import pytest

from tpullm.engine.drivers import background


@pytest.fixture(autouse=True)
def completions_are_wanted():
    """The `openai` package calls its plain completions deprecated."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(autouse=True)
def a_chunk_a_step(monkeypatch):
    """A toy is so fast that a whole reply would come in two chunks."""
    monkeypatch.setattr(background, "_LEAST_PAUSE", 0)
    monkeypatch.setattr(background, "_PAUSE_A_ROW", 0)
