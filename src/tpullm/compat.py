"""What depends on JAX's version or on its private modules, in one place."""

from typing import Protocol

COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


class KeyValueStore(Protocol):
    def key_value_set(self, key: str, value: str) -> None: ...

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str: ...

    def key_value_delete(self, key: str) -> None: ...


def coordination_store() -> KeyValueStore:
    """The store of `jax.distributed`. Unlike a collective, a read from it can time out."""
    from jax._src.distributed import global_state

    assert global_state.client is not None
    return global_state.client
