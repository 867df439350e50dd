"""Where the arrays that users train lie, so that a jitted update returns them as it was given them.

An optimizer makes its count with `jnp.zeros`, uncommitted. If any other argument of an update is committed,
so is the count that comes back, and the second call compiles again. So a model on JAX's default device
alone lends uncommitted arrays, for which a sharding of None stands here.
"""

import jax
import numpy as np
from jax.sharding import NamedSharding

from tpullm.executor.compat import uncommitted


def lent_sharding(sharding: NamedSharding) -> NamedSharding | None:
    """Return the sharding that users see in place of the engine's own."""
    default, chosen = jax.local_devices()[0], jax.config.jax_default_device  # type: ignore[attr-defined]
    is_default = sharding.device_set == {default} and chosen in (None, default)
    return None if is_default else sharding


def placed(array: jax.Array | np.ndarray, sharding: NamedSharding | None) -> jax.Array:
    """Return `array` itself if it lies there. The result may share its memory in any case."""
    if not isinstance(array, jax.Array):
        if sharding is None:
            return jax.device_put(array)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
    if sharding is None:
        return uncommitted(jax.device_put(array, jax.local_devices()[0])) if array.committed else array
    return array if array.committed and array.sharding == sharding else jax.device_put(array, sharding)


def pinned(array: jax.Array | np.ndarray, sharding: NamedSharding | None) -> jax.Array | np.ndarray:
    """Give the gradient of a traced array this sharding, where the compiler would choose one of its own."""
    if sharding is None or not isinstance(array, jax.core.Tracer):
        return array
    return jax.lax.with_sharding_constraint(array, sharding)
