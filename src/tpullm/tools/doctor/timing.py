"""Times an engine with dummy weights, as shares of what plain programs reach on the same device."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpullm.bench.cost_model import CostModel
from tpullm.config import EngineConfig
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import choose_devices, mesh_of
from tpullm.executor.memory import free_bytes
from tpullm.params import SamplingParams
from tpullm.weights.config import ModelConfig

_LLAMA = {"model_type": "llama", "torch_dtype": "bfloat16", "max_position_embeddings": 4096}
_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_LLAMA_8B = _LLAMA | dict(zip(_KEYS, (32, 4096, 14336, 32, 8), strict=True)) | {"vocab_size": 128256}
_SMOLLM_135M = _LLAMA | dict(zip(_KEYS, (30, 576, 1536, 9, 3), strict=True)) | {"vocab_size": 49152}
_LAYER_BYTES, _OTHER_BYTES = 436e6, 4e9
"""Those of one of Llama-3.1-8B's layers, and those of its tables, a small pool and a step."""
_DECODE_ROWS, _DECODE_CONTEXT, _DECODE_STEPS = (1, 16), 128, 32
_REPEATS = 5


def model_for(device: jax.Device, num_devices: int) -> dict[str, Any]:
    """Return the config of Llama-3.1-8B, with as many layers as fit, or on a CPU that of SmolLM2-135M."""
    if device.platform == "cpu":
        return _SMOLLM_135M
    layers = int((0.9 * free_bytes([device]) * num_devices - _OTHER_BYTES) // _LAYER_BYTES)
    return _LLAMA_8B | {"num_hidden_layers": min(max(layers, 1), 32)}


def measure(
    model: dict[str, Any], options: Mapping[str, Any], dtype: np.dtype, device: jax.Device
) -> Iterator[str]:
    """Yield the report's lines as they are measured. A step's time includes the host's part."""
    with jax.default_device(device):
        bandwidth, flops = _bandwidth(device), _flops(device, dtype)
    yield f"A device reads at {bandwidth / 1e9:,.0f} GB/s, and multiplies at {flops / 1e12:,.2f} TFLOP/s."

    options = {
        "load_format": "dummy",
        "max_num_seqs": max(_DECODE_ROWS),
        "enable_prefix_caching": False,
        **options,
    }
    config = EngineConfig(**options)
    mesh = mesh_of(choose_devices(config.tensor_parallel_size))
    setup = ModelSetup(ModelConfig(model), config, mesh)
    costs, limits = CostModel.of(setup), setup.limits
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(model))
        engine = Engine(folder, skip_tokenizer_init=True, **options)
    name = "SmolLM2-135M" if model is _SMOLLM_135M else "Llama-3.1-8B"
    yield f"{name}'s shape, {model['num_hidden_layers']} layers of dummy weights in {dtype}"
    yield f"on {engine.kernels}:"

    with engine:
        for rows in _DECODE_ROWS:
            seconds = _decode_seconds(engine, rows)
            spans = [(_DECODE_CONTEXT + _DECODE_STEPS // 2, 1)] * rows
            share = sum(cost.num_bytes for cost in costs.pass_costs(spans, rows, rows)) / seconds / bandwidth
            yield f"{_speed(f'decode, batch of {rows}', rows, seconds)}, {share:.0%} of the bandwidth"
        tokens = min(limits.max_num_batched_tokens, limits.max_model_len - 1)
        seconds = _median_seconds(
            partial(engine.generate, [1] * tokens, SamplingParams(max_tokens=1), use_tqdm=False)
        )
        share = sum(cost.flops for cost in costs.pass_costs([(0, tokens)], tokens, 1)) / seconds / flops
        yield f"{_speed(f'prefill of {tokens}', tokens, seconds)}, {share:.0%} of the FLOP/s"


def _speed(name: str, tokens: int, seconds: float) -> str:
    return f"  {name:20}{1e3 * seconds:9.2f} ms, {tokens / seconds:9,.0f} tokens/s"


def _decode_seconds(engine: Engine, rows: int) -> float:
    """Return the median time of a pass, over the steps in which every row decodes."""
    for _ in range(rows):
        engine.add_request([1] * _DECODE_CONTEXT, SamplingParams(max_tokens=_DECODE_STEPS, ignore_eos=True))
    times = []
    while engine.has_unfinished_requests():
        start = time.perf_counter()
        plan = engine.step().plan
        if plan.num_tokens == len(plan.rows) == rows:
            times.append((time.perf_counter() - start) / len(list(plan.passes())))
    if not times:
        raise ConfigError(f"these options never let {rows} rows decode at once, which `tpullm doctor` times")
    return statistics.median(times)


def _bandwidth(device: jax.Device) -> float:
    """Read an array that no cache holds."""
    words = jnp.ones((2**15 if device.platform == "cpu" else 2**17, 2**12), jnp.float32)
    return words.nbytes / _queued_seconds(partial(jax.jit(lambda x: x.sum(axis=1)), words))


def _flops(device: jax.Device, dtype: np.dtype) -> float:
    """Multiply large squares. A CPU without 16-bit products is at its fastest in NumPy's float32."""
    size = 1024 if device.platform == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    products = [partial(jax.jit(partial(jnp.dot, preferred_element_type=jnp.float32)), square, square)]
    if device.platform == "cpu":
        products.append(partial(np.matmul, *np.ones((2, size, size), np.float32)))
    return 2 * size**3 / min(map(_queued_seconds, products))


def _queued_seconds(run: Callable[[], object]) -> float:
    """Time several calls in a row, so that the device does not wait for the host between them."""
    return _median_seconds(lambda: [run() for _ in range(_REPEATS)]) / _REPEATS


def _median_seconds(run: Callable[[], object]) -> float:
    """The first call compiles, and is left out."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
