"""The Pallas kernel, lowered for TPUs and put through their real compiler. docs/kernel.md has the command."""

import math
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.tpus import abstract_mesh, lowered_for_tpu
from tpullm.batch.inputs import Ragged
from tpullm.errors import ConfigError
from tpullm.executor.devices import mesh_of
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.pallas import PallasAttention
from tpullm.tools.compile.topology import described_devices

V5E, V6E, TPU7X = CHIPS = "v5e:2x2", "v6e:2x2", "tpu7x:2x2x1"
FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class Layer:
    spec: AttentionSpec
    tokens: int = 512
    block_size: int = 128
    dtype: str = "bfloat16"
    cache_dtype: str = "bfloat16"
    max_length: int = 8192
    learned: bool = False
    """It has sinks and scales."""


LLAMA = AttentionSpec(32, 8, 128, 0.09)
EVERYTHING = AttentionSpec(16, 2, 64, 0.125, window=128, chunk=1000, soft_cap=30.0)
LAYERS = {
    "smollm2": (Layer(AttentionSpec(9, 3, 64, 0.125), tokens=16, block_size=16), CHIPS),
    "llama-3-8b": (Layer(LLAMA, tokens=2048), CHIPS),
    "all-features-fp8": (Layer(EVERYTHING, 128, block_size=32, cache_dtype=FP8, learned=True), CHIPS),
    "odd-shape": (Layer(AttentionSpec(35, 5, 72, 0.1), tokens=384, block_size=48), [V5E, TPU7X]),
    "float32": (Layer(AttentionSpec(4, 2, 128, 0.1), 32, dtype="float32", cache_dtype="float32"), [V5E, V6E]),
    "one-kv-head": (Layer(AttentionSpec(8, 1, 256, 0.06), block_size=256), [V6E, TPU7X]),
    "many-wide-heads": (Layer(AttentionSpec(32, 32, 256, 0.06)), [TPU7X]),
    "gemma-4-31b": (Layer(AttentionSpec(32, 4, 512, 1.0)), CHIPS),
    "deepseek-v3": (Layer(AttentionSpec(16, 1, 576, 0.1, latent=512)), CHIPS),
    "gemma-3-images": (Layer(AttentionSpec(8, 4, 256, 0.06, window=1024, bidirectional=256)), [V6E]),
    "256-rows-of-128k": (Layer(LLAMA, tokens=8192, block_size=16, max_length=2**17), [V6E]),
}


def attention_call(layer, mesh):
    """The jitted function and the types of its arguments, of which the pool is the first."""
    device, spec, size = mesh.abstract_mesh.abstract_device, layer.spec, layer.block_size
    paging = Paging(2**17 // size, size, jnp.dtype(layer.cache_dtype), 256, layer.max_length // size)
    backend = PallasAttention(device_kind=device.device_kind)

    def placed(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    pool = backend.cache_type(spec, paging)
    heads = zip(
        (spec.num_heads, *[spec.num_kv_heads] * 2),
        (spec.head_dim, spec.head_dim, spec.value_dim),
        strict=True,
    )
    qkv = [placed((layer.tokens, *shape), layer.dtype) for shape in heads]
    ragged = Ragged.of([0], [1], np.zeros((1, 1), np.int32), size)
    metadata = tuple(placed(x.shape, x.dtype) for x in backend.prepare(ragged, layer.tokens, spec, paging))
    learned = [placed(shape, "float32") for shape in ((spec.num_heads,), (), ()) if layer.learned]
    attend = jax.jit(lambda *arrays: backend.attend(*arrays, spec, paging), donate_argnums=0)
    return attend, (placed(pool.shape, pool.dtype), *qkv, metadata, AttentionParams(*learned))


@pytest.mark.tpu_lowering
@pytest.mark.parametrize("name", LAYERS)
def test_lowers_to_one_mosaic_call_that_aliases_the_pool(name):
    layer, chips = LAYERS[name]
    mesh = abstract_mesh(chips[list(LAYERS).index(name) % len(chips)], 1)
    with jax.sharding.use_abstract_mesh(mesh):
        text = lowered_for_tpu(*attention_call(layer, mesh))
    (call,) = (line for line in text.splitlines() if "@tpu_custom_call" in line)
    assert "output_operand_aliases" in call
    assert "disable_bounds_checks" in call
    assert ("input_memory_space_colors" in call) == (mesh.abstract_device.device_kind == "TPU7x")


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(("name", "chip"), [(name, chip) for name in LAYERS for chip in LAYERS[name][1]])
def test_compiles_with_the_pool_in_place(name, chip):
    mesh = mesh_of(described_devices(chip)[:1])
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        attend, (pool, *rest) = attention_call(LAYERS[name][0], mesh)
        compiled = attend.lower(pool, *rest).compile()
    # Equality also shows that the chip's own tiling adds no padding to the pool.
    assert compiled.memory_analysis().alias_size_in_bytes == math.prod(pool.shape) * pool.dtype.itemsize
    shape = re.escape(f"[{','.join(map(str, pool.shape))}]")
    makers = re.findall(rf"^\s*(?:ROOT )?%\S+ = [^=]*?{shape}[^=]*? ([a-z-]+)\(", compiled.as_text(), re.M)
    assert set(makers) - {"get-tuple-element", "tuple"} == {"parameter", "custom-call"}


def test_libtpu_is_left_alone_without_its_variables(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", lambda *_: pytest.fail("reached"))
    with pytest.raises(ConfigError, match="TPU_SKIP_MDS_QUERY=1"):
        described_devices(V6E)


@pytest.mark.tpu_compiler
def test_an_unknown_topology_is_refused():
    with pytest.raises(ConfigError, match="could not describe 'v6e:3'"):
        described_devices("v6e:3")
