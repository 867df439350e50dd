"""Checks the attention back end that this machine's device would use against dense attention in NumPy."""

import itertools

import jax

from tpullm.kernels.contract import AttentionSpec
from tpullm.runtime.backends import choose_backend
from tpullm.testing.attention import AttentionCase, RaggedRow, check_attention_case

SPECS = [
    AttentionSpec(32, 8, 128, 128**-0.5),
    AttentionSpec(9, 3, 64, 0.125),
    AttentionSpec(8, 1, 64, 0.125, window=128, soft_cap=30.0),
]
STEP = (
    RaggedRow(600, 1),
    RaggedRow(300, 5, shared_blocks=2),
    RaggedRow(0, 3, poisoned=True),
    RaggedRow(250, 300),
)

if __name__ == "__main__":
    device = jax.local_devices()[0]
    backend = choose_backend("auto", device)
    for spec, (dtype, fp8) in itertools.product(
        SPECS, [("bfloat16", False), ("bfloat16", True), ("float32", False)]
    ):
        check_attention_case(
            backend, AttentionCase(spec, (STEP,), 128, dtype, fp8, sinks=spec.window is not None)
        )
        print(
            f"{type(backend).__name__} on {device.device_kind} is right for {spec}, {dtype}{', fp8 KV' * fp8}"
        )
