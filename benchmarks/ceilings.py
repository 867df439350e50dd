"""What the device can do at best through JAX, and what a workload needs at least.

Run alone, it prints the device's name, bytes a second and FLOPs a second as JSON.
"""

import json
import time

from workloads import Workload


def least_work(config: dict, workload: Workload) -> tuple[float, float]:
    """The bytes that a dense bfloat16 model must read and the FLOPs that it must do."""
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    q, kv = heads * head_dim, config["num_key_value_heads"] * head_dim
    body, head = (
        layers * hidden * (2 * q + 2 * kv + 3 * config["intermediate_size"]),
        hidden * config["vocab_size"],
    )
    flops, read = 2 * head * workload.num_generated, 2 * (body + head) * max(workload.output_lengths)
    for prompt, output in zip(workload.prompt_lengths, workload.output_lengths, strict=True):
        decodes = workload.samples * (output - 1)
        flops += 2 * body * (prompt + decodes) + 4 * layers * q * (
            prompt**2 / 2 + decodes * (prompt + output / 2)
        )
        read += 4 * layers * kv * ((output - 1) * prompt + decodes * output / 2)
    return read, flops


def measure() -> dict:
    import jax
    import jax.numpy as jnp

    def fastest(function, *arrays):
        times = []
        for _ in range(12):
            start = time.perf_counter()
            jax.block_until_ready(function(*arrays))
            times.append(time.perf_counter() - start)
        return min(times)

    device = jax.local_devices()[0]
    size, stream = (2048, 2**27) if device.platform == "cpu" else (8192, 2**29)
    square = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    matmul = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.float32))
    return {
        "device": f"{device.device_kind}, JAX {jax.__version__}",
        "bytes": 4 * stream / fastest(jax.jit(lambda x: x.sum(axis=1)), jnp.ones((stream // 4096, 4096))),
        "flops": 2 * size**3 / fastest(matmul, square, square),
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
