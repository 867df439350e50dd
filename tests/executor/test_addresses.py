"""On a CPU, a program finds its layers' weights through a table of their addresses."""

import gc
import weakref
from contextlib import suppress

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from tests.helpers import greedy
from tests.layers.devices import mesh_of
from tests.tiny_models import write_tiny_llama
from tpullm import Engine, TpullmError
from tpullm.executor.addresses import address_table
from tpullm.kernels.cpu.calls import Addressed, call_kernel
from tpullm.kernels.operands import aligned_empty

SMALL = {"max_num_batched_tokens": 8, "num_blocks": 4, "max_model_len": 64}
FLOAT32 = np.dtype(np.float32)

pytestmark = pytest.mark.usefixtures("installed")


def table_of(rows):
    return address_table(rows, NamedSharding(mesh_of(1), PartitionSpec()))


def read(table, row, column, size):
    source = Addressed(table, np.int32(row), column, (size,), FLOAT32)
    return np.asarray(
        call_kernel("copy", {"x": source}, {"y": jax.ShapeDtypeStruct((size,), FLOAT32)}, {})[0]
    )


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_layer_adds_one_native_call_and_only_its_cache_as_an_argument(tmp_path, quantization):
    def counts(depth):
        sizes = {"num_hidden_layers": depth, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
        engine = Engine(write_tiny_llama(tmp_path / str(depth), **sizes), quantization=quantization, **SMALL)
        _, function, arguments = engine.core.model.executor.forward_program(1)
        text = function.lower(*arguments).compile().as_text()
        return np.array([len(jax.tree.leaves(arguments)), text.count('custom_call_target="tpullm_kernel"')])

    assert (counts(4) - counts(1)).tolist() == [3, 3]


@pytest.mark.parametrize("dtype", ["uint32", "uint16", "uint8", "bfloat16"])
def test_a_listed_array_is_not_copied(dtype):
    array = jax.numpy.ones((3, 5), dtype)
    entry = np.asarray(table_of([[array]])).view(np.uint64)[0, 0]
    assert entry.tolist() == [array.unsafe_buffer_pointer(), array.nbytes]


def test_a_table_keeps_its_arrays_for_as_long_as_it_lasts():
    memory = aligned_empty((1000,), FLOAT32)
    memory[:] = np.arange(1000)
    array, owner = jax.device_put(memory), weakref.ref(memory.base)
    table = table_of([[], [array]])
    array.delete()
    del memory, array
    gc.collect()
    assert owner() is not None
    assert read(table, 1, 0, 1000).tolist() == list(range(1000))
    jax.effects_barrier()
    del table
    gc.collect()
    assert owner() is None


@pytest.mark.parametrize(("row", "column", "size"), [(0, 0, 5), (1, 1, 1), (2, 0, 1), (-1, 0, 1), (0, 2, 1)])
def test_what_a_table_does_not_list_is_refused(row, column, size):
    four = jax.numpy.ones(4)
    table = table_of([[four, four], [four]])
    with pytest.raises((RuntimeError, ValueError), match="outside its memory|no such column"):
        read(table, row, column, size)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_donating_a_listed_weight_never_changes_results_silently(tiny_llama, dtype):
    engine = Engine(tiny_llama, dtype=dtype, enable_prefix_caching=False, **SMALL)

    def logprob():
        return engine.generate([5, 6, 7], greedy(2, logprobs=0))[0].outputs[0].cumulative_logprob

    before = logprob()
    gains = [leaf for leaf in jax.tree.leaves(engine.params["layers"]) if leaf.ndim == 1]
    assert gains
    jax.block_until_ready(jax.jit(lambda gains: [gain + 1 for gain in gains], donate_argnums=0)(gains))
    with suppress(TpullmError):
        assert logprob() == before
