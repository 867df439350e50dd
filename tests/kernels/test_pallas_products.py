"""The Pallas matmuls and adapters: their results, the bytes that they copy, and their lowering."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import tpu as pltpu

from tests.kernels.cpu.cases import BFLOAT16, FLOAT32, KINDS, MatrixCase
from tests.kernels.product_cases import assert_close, check_low_rank, check_matmul
from tests.tpus import abstract_mesh, lowered_for_tpu
from tpullm import ConfigError
from tpullm.batch.inputs import Ragged
from tpullm.bench.cost_model import CHIPS
from tpullm.kernels.backend import XLA
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.operands import DeviceMatrix
from tpullm.kernels.pallas import PallasAttention, Tile, Tiles, copies, matmul
from tpullm.kernels.pallas.backend import PallasBackend
from tpullm.kernels.pallas.copies import Load

pytestmark = pytest.mark.both_versions
INTERPRETED = PallasBackend.of(None)
STRICT = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
thorough = partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture
def narrow_tiles(monkeypatch):
    monkeypatch.setattr(matmul, "WEIGHT_TILE_BYTES", 1)
    monkeypatch.setattr(matmul, "MOST_ADAPTER_OUTPUTS", 128)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_quantized_matrix(kind, narrow_tiles):
    check_matmul(INTERPRETED, MatrixCase(kind, 100, 3, 32, BFLOAT16, gated=True, bias=True), [5])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [k if k in ("float", "int8", "mxfp4") else thorough(k) for k in KINDS])
def test_experts(kind, narrow_tiles):
    check_matmul(INTERPRETED, MatrixCase(kind, 200, 2, 32, BFLOAT16, experts=4, bias=True), [3, 0, 40, 1])


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", [[600], [0, 0], [130, 200]], ids=str)
def test_float32_and_many_rows_or_none(kind, counts):
    case = MatrixCase(kind, 24, 2, 6, FLOAT32, experts=2 * (len(counts) > 1), seed=1)
    check_matmul(INTERPRETED, case, counts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "channel", "block"])
def test_the_narrow_types_of_7x(kind):
    check_matmul(PallasBackend.of("TPU7x", True), MatrixCase(kind, 40, 2, 128, BFLOAT16), [3])


@pytest.mark.slow
def test_int8_keeps_small_inputs_beside_outliers():
    (form, *arrays), _ = MatrixCase("int8", 40, 2, 32).make()
    matrix = DeviceMatrix(type(form)(**vars(form) | {"outliers": True}), *arrays)
    x = np.random.default_rng(0).normal(size=(3, 64)).astype("f4") * np.r_[300, np.ones(63)].astype("f4")
    assert_close(INTERPRETED.matmul(x, matrix), XLA.matmul(x, matrix))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slots", "counts"),
    [([2, -1, 0, 2] * 17 + [-1] * 70, None), ([-1, -1], None), ([1, 3, -1, 1], [1, 0, 3])],
)
def test_adapters(slots, counts, narrow_tiles):
    check_low_rank(INTERPRETED, slots, 24, 200, counts)


def test_groups_that_fill_no_register_are_refused():
    with pytest.raises(ConfigError, match="multiple of 16 inputs.*groups of 8"):
        PallasBackend.of("TPU v6 lite").pack(MatrixCase("uint4", 8, 2, 8).make()[0])


@pytest.fixture
def copied(monkeypatch):
    """The bytes that the TPU interpreter moves to and from HBM for a kernel: its blocks and its DMAs."""
    moved, get, store = Counter(), interpreter.get, interpreter.store

    def counts(arguments, options):
        in_hbm = str(interpreter.TPU_MEMORY_SPACE_NAMES[int(arguments[3])]).lower() in ("hbm", "any")
        return in_hbm and options.keys() & {"input_name", "output_name", "src_device_id"}

    def counted_get(*arguments, **options):
        token, values = get(*arguments, **options)
        moved["bytes"] += values.nbytes if counts(arguments, options) else 0
        return token, values

    def counted_store(*arguments, **options):
        moved["bytes"] += arguments[6].nbytes if counts(arguments, options) else 0
        return store(*arguments, **options)

    counted_get.__wrapped__, counted_store.__wrapped__ = counted_get, counted_store  # what a DMA calls
    monkeypatch.setattr(interpreter, "get", counted_get)
    monkeypatch.setattr(interpreter, "store", counted_store)
    jax.clear_caches()  # a kernel that is already traced would count into an earlier test

    def measure(function, *arguments):
        moved.clear()
        jax.block_until_ready(function(*arguments))
        jax.effects_barrier()
        return moved["bytes"]

    return measure


def by_formula(function, arguments, load):
    (launch,) = [
        e for e in jax.make_jaxpr(function)(*arguments).eqns if e.params.get("name") in copies.PRODUCTS
    ]
    return copies.PRODUCTS[launch.params["name"]](
        [v.aval for v in launch.invars], launch.outvars[0].aval, load
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "outputs", "counts"),
    [
        ("uint4", 256, [1024]),
        ("mxfp4", 256, [3, 0, 0, 40, 1]),
        thorough("float", 256, [3, 0, 0, 40, 1]),
        thorough("float", 256, [0, 9, 0]),
        thorough("block", 128, [1024]),
        thorough("int8", 256, [5]),
        thorough("channel", 256, [0, 2, 2]),
        thorough("int4", 256, [5]),
    ],
)
def test_a_matmul_copies_what_its_formula_says(kind, outputs, counts, copied, narrow_tiles):
    kernels, experts = PallasBackend.of(None, STRICT), len(counts) * (len(counts) > 1)
    matrix = kernels.pack(MatrixCase(kind, outputs, 2, 32, BFLOAT16, experts, bias=True).make()[0])
    x = jnp.ones((128 if experts else counts[0], 64))

    def multiply(x):
        return kernels.matmul(x, matrix, jnp.array(counts) if experts else None)

    assert copied(multiply, x) == by_formula(multiply, [x], Load(np.count_nonzero(counts), sum(counts))) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("used", "rows"), [(2, 128), thorough(0, 8), thorough(1, 128), thorough(3, 8)])
def test_adapters_copy_the_slots_in_use_alone(used, rows, copied, narrow_tiles):
    kernels, slots = PallasBackend.of(None, STRICT), jnp.arange(rows) % (used + 1) - 1
    few, many = ([jnp.ones((rows, 16)), jnp.ones((n, 8, 16)), jnp.ones((n, 8, 256)), slots] for n in (4, 64))
    expected = by_formula(kernels.low_rank, few, Load(adapters=used))
    assert (
        copied(kernels.low_rank, *many) == expected == by_formula(kernels.low_rank, many, Load(adapters=used))
    )


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("window", [None, 20])
def test_attention_copies_what_its_formula_says(window, copied):
    spec, paging = AttentionSpec(4, 2, 64, 0.1, window=window), Paging(12, 32, BFLOAT16, 3, 4)
    backend = PallasAttention(STRICT, tiles=Tiles(Tile(1, 2, 2), Tile(8, 1, 2)))
    ragged = Ragged.of([70, 32, 21], [1, 1, 13], np.arange(12, dtype=np.int32).reshape(3, 4), 32)
    pool, q, kv = backend.cache_type(spec, paging), jnp.ones((16, 4, 64)), jnp.ones((16, 2, 64))
    arguments = jnp.zeros(pool.shape, pool.dtype), q, kv, kv, backend.prepare(ragged, 16, spec, paging)
    moved = copied(backend.attend, *arguments, AttentionParams(), spec, paging)
    assert moved == copies.attention(backend, ragged, 16, spec, paging)


@pytest.mark.tpu_lowering
@pytest.mark.parametrize("chip", ["tpu7x", thorough("v5e"), thorough("v6e")])
@pytest.mark.parametrize("experts", [0, thorough(2)])
def test_every_encoding_lowers(chip, experts):
    kernels = PallasBackend.of(CHIPS[chip].device_kind)
    for kind in KINDS[not experts :]:
        form, *arrays = kernels.pack(MatrixCase(kind, 2880, 2, 128, BFLOAT16, experts, bias=True).make()[0])

        def multiply(arrays, x, counts, form=form):
            return kernels.matmul(x, DeviceMatrix(form, *arrays), counts)

        operands = arrays, np.ones((16, 256), "f4"), np.ones(2, "i4") if experts else None
        types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), operands)
        with jax.sharding.use_abstract_mesh(abstract_mesh(chip, 1)):
            assert "@tpu_custom_call" in lowered_for_tpu(jax.jit(multiply), types)
