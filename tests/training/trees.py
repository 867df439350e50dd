"""Examples that share their beginnings in every way, and a comparison of trees of arrays."""

import jax
import numpy as np

from tpullm.training import Example


def forest(vocab_size, seed=0):
    """Return examples with two roots, forks of forks, a twin, and one that ends inside another."""
    rng = np.random.default_rng(seed)

    def new(first, length):
        return [first, *rng.integers(3, vocab_size, length - 1).tolist()]

    root = new(3, 9)
    trunk = root + new(4, 13)
    texts = [trunk + new(5, 8), new(4, 17), root + new(5, 1), trunk + new(6, 3), root + new(6, 2), trunk[:15]]
    texts += [trunk[:10] + new(2, 30), texts[0], root[:1] + new(2, 4), new(5, 2)]
    examples = []
    for ids in texts:
        weights = rng.normal(size=len(ids)) * (rng.random(len(ids)) < 0.7)
        weights[0], weights[-1] = 0, 1
        examples.append(Example(ids, weights, rng.normal(-7, 1, len(ids)), rng.normal(size=len(ids))))
    return examples


def assert_close(ours, theirs, share=2e-4):
    """Allow each array an error of this share of its largest entry."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert any(np.any(array) for array in jax.tree.leaves(theirs))
    for (path, own), other in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        error = share * np.abs(other).max()
        np.testing.assert_allclose(own, other, atol=error, rtol=0, equal_nan=False, err_msg=str(path))


def assert_same(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def gradient_of(trainer, examples, *loss, **options):
    """Return a call's result and its gradient, and leave the trainer as it was."""
    result = trainer.forward_backward(examples, *loss, **options)
    gradient = jax.device_get(trainer.gradient)
    trainer.zero_grad()
    return result, gradient


def shares_the_samplers_weights(trainer):
    def addresses(model):
        return {
            shard.data.unsafe_buffer_pointer()
            for x in jax.tree.leaves(model)
            for shard in x.addressable_shards
        }

    return addresses(trainer._trainable.frozen_model) <= addresses(trainer._trainable.executor.model)
