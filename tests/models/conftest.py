import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These models are tiny, so nearly all the time would go on optimizing their machine code."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
