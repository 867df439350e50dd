"""Which matmuls are told of the padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.layers.devices import mesh_of
from tests.models import tiny
from tpullm import layers
from tpullm.layers.linear import Linear, SkipsPadding, with_live_rows
from tpullm.layers.lora import parts_of
from tpullm.layers.sharding import TENSOR
from tpullm.models.draft_heads import load_mtp
from tpullm.models.registry import build_model
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors, RandomTensors

FLOAT32 = np.dtype(np.float32)


def shapes(keys, family=None):
    mesh = jax.sharding.AbstractMesh((1,), (TENSOR,))
    return build_model(ModelConfig(keys), NoTensors(), mesh, FLOAT32, None, False, family=family)


def not_told(part):
    """A mixture gives its experts no padding, so it is told in place of their stacks."""
    nodes = nnx.iter_graph(with_live_rows(part, jnp.int32(2)))
    takers = [(path, node) for path, node in nodes if isinstance(node, SkipsPadding)]
    return [path for path, node in takers if (node.num_live_rows is None) != is_stack(node)]


def is_stack(node):
    return isinstance(node, Linear) and node.form.stacked


@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_no_family_multiplies_its_padding(model_type):
    model = shapes(tiny.FAMILIES[model_type] | {"model_type": model_type})
    assert not any(map(not_told, parts_of(model)))


def test_a_draft_head_does_not_multiply_its_padding():
    keys = tiny.FAMILIES["qwen3_5_text"] | {"model_type": "qwen3_5_text"}
    head = shapes(keys, lambda config, loader: load_mtp(shapes(keys), 1, config, loader))
    assert not not_told(head)


class ReusesOut(layers.Attention):
    def mixed(self, projected, rotation, attend, params):
        queries = projected[:, :, :1]
        return self.out(queries.reshape(len(projected), -1)[::-1])[::-1].reshape(len(projected), 2, 4)


class Reversed(ReusesOut):
    def __call__(self, x, rotation, attend):
        return super().__call__(x[::-1], rotation, attend)[::-1]


@pytest.mark.parametrize(("cls", "num_computed"), [(ReusesOut, 2), (Reversed, 5)])
def test_a_users_attention_skips_padding_only_where_its_rows_are_the_tokens(installed, cls, num_computed):
    loader = layers.Loader(RandomTensors(0, FLOAT32), mesh_of(1), FLOAT32, backend=installed)
    attention = cls.load(loader, layers.AttentionSpec(2, 2, 4, 0.5), 8, bias=False)
    x = np.random.default_rng(0).normal(size=(5, 8)).astype("f4")
    whole = np.asarray(attention(x, None, None))
    assert whole.all()
    skipped = with_live_rows(attention, jnp.int32(2))(x, None, None)
    np.testing.assert_array_equal(skipped, whole * (np.arange(5) < num_computed)[:, None])
