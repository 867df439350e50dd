"""A step's forward programs. The comparison with transformers is in training/."""

import numpy as np
import pytest
from flax import nnx

from tests.helpers import greedy
from tests.tiny_models import write_tiny_llama
from tpullm import Engine, SamplingParams
from tpullm import layers as nn
from tpullm.layers.decoder import ParallelLayer
from tpullm.models.llama import Llama
from tpullm.models.registry import FAMILIES

LAYERS = list(range(6))
PROMPT = [20, 21, 22]


@pytest.fixture(scope="module")
def engine(tmp_path_factory, installed):
    folder = write_tiny_llama(tmp_path_factory.mktemp("six"), num_hidden_layers=len(LAYERS))
    return Engine(folder, max_num_batched_tokens=8, num_blocks=32)


def states(engine, layers, steering=None):
    return engine.generate(PROMPT, greedy(1, hidden_states=layers, steering=steering))[0].hidden_states


def test_steering_and_hidden_states_compile_nothing_for_other_layers(engine):
    plain = states(engine, [0, 1], {5: np.zeros(40)})
    compiled = engine.stats().num_compilations
    steered = states(engine, [1, 4, 5], {1: np.ones(40)})
    assert engine.stats().num_compilations == compiled
    np.testing.assert_array_equal(steered[1], plain[1] + 1)


def test_each_of_many_requests_is_steered_at_every_layer_as_it_is_alone(engine):
    rng = np.random.default_rng(0)
    steerings = [{layer: rng.normal(size=40) for layer in LAYERS} for _ in range(8)]
    outputs = engine.generate([[7]] * 8, [greedy(1, hidden_states=LAYERS, steering=s) for s in steerings])
    for output, steering in zip(outputs, steerings, strict=True):
        for layer in LAYERS:
            (alone,) = engine.generate([7], greedy(1, hidden_states=[layer], steering=steering))
            np.testing.assert_array_equal(output.hidden_states[layer], alone.hidden_states[layer])
            assert output.outputs[0].token_ids == alone.outputs[0].token_ids


@pytest.mark.parametrize("kernels", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_the_last_feed_forward_at_the_logits_rows_gives_what_it_does_at_every_token(tiny_llama, kernels):
    engine = Engine(tiny_llama, dtype="float32", kernels=kernels, max_num_batched_tokens=128, num_blocks=32)
    long, short = list(range(3, 73)), list(range(80, 110))
    # 70 logits rows are three chunks, and the short prompt's one row lies far behind them.
    scored, last = engine.generate([long, short], [greedy(1, prompt_logprobs=0), greedy(1, logprobs=0)])
    found = [entry[token].logprob for entry, token in zip(scored.prompt_logprobs[1:], long[1:], strict=True)]
    ids = np.array([long, short + last.outputs[0].token_ids + [0] * 39])
    expected = engine.model.logprobs(engine.params, ids, np.ones(ids.shape))
    np.testing.assert_allclose(found, expected[0], atol=1e-4)
    np.testing.assert_allclose(last.outputs[0].cumulative_logprob, expected[1, 29], atol=1e-4)


class FeedForwardFirst(nn.Layer):
    def __call__(self, x, ctx):
        return self.mixer(self.feed_forward(x), ctx)


@pytest.mark.parametrize("layer_type", [ParallelLayer, FeedForwardFirst])
def test_a_last_layer_that_uses_its_feed_forward_otherwise_runs_it_at_every_token(layer_type):
    def model(at):
        spec = nn.AttentionSpec(num_heads=2, num_kv_heads=2, head_dim=8, scale=8**-0.5)
        norm = nn.RMSNorm(at / "norm", 16, 1e-6)
        mixer = nn.Mixer(norm, nn.Attention.load(at / "attn", spec, 16, bias=False), None)
        layer = layer_type(mixer, nn.FeedForward(norm, lambda x: 3 * x[:, ::-1]))
        tables = nn.load_tables(at / "embed", at / "head", 10, 16, tied=False)
        return nn.Decoder(nn.Ends(tables, norm), [layer], max_length=8)

    engine = Engine.from_module(model)
    (sample,) = engine.generate([1, 2, 3], greedy(1, logprobs=0))[0].outputs
    expected = engine.model.logprobs(engine.params, [[1, 2, 3, *sample.token_ids]], np.ones((1, 4)))
    assert sample.cumulative_logprob == pytest.approx(float(expected[0, -1]), abs=1e-5)


def test_steering_comes_before_an_edit_of_its_site_whatever_the_batch(engine):
    doubled = {"hidden_states": [1], "edit": {"layers.1.resid_post": lambda x: 2 * x}}
    params = [greedy(1, **doubled), greedy(1, **doubled, steering={1: np.ones(40)})]
    edited, both = (output.hidden_states[1] for output in engine.generate([PROMPT] * 2, params))
    np.testing.assert_allclose(both, edited + 2, atol=1e-4)


def test_a_feed_forward_that_has_no_sites_generates(tiny_llama, monkeypatch):
    class Opaque(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return self.inner(x)

    class Mine(Llama):
        def load_layer(self, *arguments):
            layer = super().load_layer(*arguments)
            layer.feed_forward = Opaque(layer.feed_forward)
            return layer

    def generated():
        params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
        return Engine(tiny_llama, num_blocks=8).generate([[5, 6, 7]], params)[0].outputs[0].token_ids

    wanted = generated()
    monkeypatch.setitem(FAMILIES, "llama", Mine)
    assert generated() == wanted
