"""MOVED."""

from tpullm.testing.toy_model import token_probabilities  # noqa: F401
