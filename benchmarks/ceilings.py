"""What the device can do at best, and what a workload needs at least.

Run alone, it prints the device's name, bytes a second and FLOPs a second as JSON.
"""

import json
import platform
import subprocess
import tempfile
import time
from pathlib import Path

from workloads import Workload


def least_work(
    config: dict, workload: Workload, quantization: str | None, bfloat16_bytes: float
) -> tuple[float, float]:
    """The bytes that a dense model must read and the FLOPs that it must do."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    q, kv = heads * head_dim, config["num_key_value_heads"] * head_dim
    kinds = config.get("layer_types") or ["attention"] * config["num_hidden_layers"]
    recurrent = [recurrent_sizes(config, kind) for kind in kinds if kind in ("mamba", "conv")]
    layers, states = len(kinds) - len(recurrent), sum(state for _, state in recurrent)
    body = hidden * (layers * (2 * q + 2 * kv) + len(kinds) * 3 * config["intermediate_size"])
    body += sum(matrices for matrices, _ in recurrent)
    head = hidden * config["vocab_size"]
    weights = {"int8": body + head, "int4": body * 9 / 16 + head}.get(
        quantization, bfloat16_bytes * (body + head)
    )
    flops, read = 2 * head * workload.num_generated, weights * max(workload.output_lengths)
    for prompt, output in zip(workload.prompt_lengths, workload.output_lengths, strict=True):
        decodes = workload.samples * (output - 1)
        flops += 2 * body * (prompt + decodes) + 4 * layers * q * (
            prompt**2 / 2 + decodes * (prompt + output / 2)
        )
        read += 4 * layers * kv * ((output - 1) * prompt + decodes * output / 2)
        read += 4 * states * decodes
    return read, flops


def recurrent_sizes(config: dict, kind: str) -> tuple[int, int]:
    """The numbers in the matrices of LFM2's convolution or of Granite's Mamba, and in Mamba's state."""
    hidden = config["hidden_size"]
    if kind == "conv":
        return 4 * hidden**2, 0
    heads, state_size = config["mamba_n_heads"], config["mamba_d_state"]
    values = heads * config["mamba_d_head"]
    return hidden * (3 * values + 2 * config["mamba_n_groups"] * state_size + heads), values * state_size


def measure_cpu() -> dict:
    """In C++, with the instruction set and the threads that the native kernels use."""
    from tpullm.kernels.cpu import toolchain
    from tpullm.kernels.cpu.library import open_library

    library = open_library()
    flags = toolchain.LEVELS[platform.machine().replace("arm64", "aarch64")][library.level]
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_suffix(".cc"), Path(scratch) / "ceilings"
        build = [
            "c++",
            "-std=c++17",
            "-O2",
            "-pthread",
            *flags,
            "-I",
            toolchain.SOURCES,
            source,
            "-o",
            program,
        ]
        subprocess.run(build, check=True)
        bytes_, flops = map(float, subprocess.check_output([program, str(library.num_threads)]).split())
    return {"device": f"cpu, {library.level}, {library.num_threads} threads", "bytes": bytes_, "flops": flops}


def measure() -> dict:
    import jax
    import jax.numpy as jnp

    def fastest(function, *arrays):
        """Calls are queued ten at a time, so that the device does not wait for the host between them."""
        times = []
        for _ in range(6):
            start = time.perf_counter()
            jax.block_until_ready([function(*arrays) for _ in range(10)])
            times.append((time.perf_counter() - start) / 10)
        return min(times)

    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return measure_cpu()
    size, stream = 8192, 2**29
    square = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    matmul = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.float32))
    return {
        "device": f"{device.device_kind}, JAX {jax.__version__}",
        "bytes": 4 * stream / fastest(jax.jit(lambda x: x.sum(axis=1)), jnp.ones((stream // 4096, 4096))),
        "flops": 2 * size**3 / fastest(matmul, square, square),
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
