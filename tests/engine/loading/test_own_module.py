"""`Engine.from_module`, with the example's model."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.helpers import greedy
from tests.tiny_tokenizers import write_byte_level_tokenizer
from tpullm import CheckpointError, ConfigError, Engine, layers, load_extra

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "own_model.py"))
tiny, IDS = EXAMPLE["tiny"], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
OPTIONS = {"block_size": 4, "max_num_batched_tokens": 8, "max_num_seqs": 2}


class PlainFlax(nnx.Module):
    def __init__(self):
        self.mix, self.gain = nnx.Linear(32, 32, rngs=nnx.Rngs(0)), nnx.Param(jnp.float32(0.5))

    def __call__(self, x):
        return self.gain[...] * self.mix(x)


def with_mlp(make):
    """The example's model, with a third layer."""

    def build(loader):
        model, at = tiny(loader), loader / "layers" / 2
        attention = layers.Attention.load(
            at / "self_attn", layers.AttentionSpec(4, 2, 8, 0.3, window=3), 32, bias=False
        )
        norm = layers.RMSNorm(at / "norm", 32, 1e-6)
        feed_forward = layers.FeedForward(nnx.LayerNorm(32, rngs=nnx.Rngs(0)), make(loader))
        last = layers.Layer(layers.Mixer(norm, attention, None), feed_forward)
        return layers.Decoder(model.ends, [*model.layers, last], model.max_length)

    return build


mixed = with_mlp(lambda loader: PlainFlax())


def enlarged(engine):
    """Fresh weights are too small for a wrong attention to show."""
    engine.update_weights(jax.tree.map(lambda x: np.asarray(x) * 8 if x.ndim > 1 else x, engine.params))
    return engine


def paged(engine, lora=None, **fields):
    (output,) = engine.generate([IDS], greedy(1, prompt_logprobs=0, **fields), lora=lora)
    scores = [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], IDS[1:], strict=True)]
    return np.array(scores), output.captured


def dense(engine, **options):
    return np.asarray(engine.model.logprobs(engine.params, [IDS], [[1] * len(IDS)], **options)[0])


@pytest.fixture(scope="module")
def engine():
    return enlarged(Engine.from_module(mixed, **OPTIONS))


def test_paged_results_equal_dense_ones(engine):
    np.testing.assert_allclose(paged(engine)[0], dense(engine), atol=1e-4)
    assert np.ptp(dense(engine)) > 1


def test_fresh_weights_follow_the_seed_and_a_flax_module_keeps_its_own():
    first, again, other = (Engine.from_module(mixed, seed=seed).params["layers"] for seed in (1, 1, 2))
    jax.tree.map(np.testing.assert_array_equal, first, again)
    weights = [
        p[i]["mixer"]["attention"]["qkv"]["weight"] for p, i in ((first, "0"), (first, "1"), (other, "0"))
    ]
    assert len({float(np.asarray(w).sum()) for w in weights}) == 3
    assert not np.asarray(first["0"]["mixer"]["attention"]["qkv"]["bias"]).any()
    np.testing.assert_array_equal(first["0"]["mixer"]["norm"]["weight"], 1)
    np.testing.assert_array_equal(
        first["2"]["feed_forward"]["mlp"]["mix"]["kernel"], PlainFlax().mix.kernel[...]
    )


@pytest.mark.slow
def test_the_example_learns_and_is_served():
    engine, ids = EXAMPLE["main"]()
    np.testing.assert_array_equal(ids[:, 5:], ids[:, 3::-1])
    np.testing.assert_allclose(paged(engine)[0], dense(engine), atol=1e-3)
    _, found = engine.model.apply(engine.params, ids, capture=["layers.0.z", "layers.0.v"])
    z, v = (np.asarray(found[f"layers.0.{kind}"]) for kind in "zv")
    assert abs((z * v).sum(-1)).max() < 0.01 * (z * z).sum(-1).max(), "the changed attention is what ran"


@pytest.mark.slow
def test_it_is_saved_and_opened_with_its_tokenizer(engine, tmp_path):
    write_byte_level_tokenizer(tmp_path)
    first = Engine.from_module(mixed, tmp_path, **OPTIONS)
    first.update_weights(engine.params)
    first.update_weights({"norm.weight": np.full(32, 2.0), "layers.2.feed_forward.mlp.gain": np.array(0.25)})
    assert first.params["layers"]["2"]["feed_forward"]["mlp"]["gain"] == 0.25
    first.save_checkpoint(tmp_path / "saved", extra={"step": 3})
    first.export_safetensors(tmp_path / "exported")
    engine.export_safetensors(tmp_path / "bare")
    assert Engine.from_module(mixed, checkpoint=tmp_path / "bare").tokenizer is None
    for name in ("saved", "exported"):
        opened = Engine.from_module(mixed, checkpoint=tmp_path / name)
        jax.tree.map(np.testing.assert_array_equal, opened.params, first.params)
        assert opened.tokenizer.encode("abc") == first.tokenizer.encode("abc")
    assert load_extra(tmp_path / "saved") == {"step": 3}
    with pytest.raises(CheckpointError, match=r"Engine.from_module\(decoder, checkpoint="):
        Engine(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="does not use"):
        Engine.from_module(tiny, checkpoint=tmp_path / "saved")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"tensor_parallel_size": 2}, 1e-4),
        ({"kernels": "xla", "speculative_config": {"method": "ngram"}}, 1e-4),
        ({"quantization": "int8"}, 0.1),
        ({"dtype": "bfloat16"}, 0.15),
    ],
)
def test_options_adapters_and_hooks(engine, options, tolerance, tmp_path):
    engine.export_safetensors(tmp_path / "weights")
    assert Engine.from_module(mixed, **options).num_layers == 3
    other = Engine.from_module(mixed, checkpoint=tmp_path / "weights", max_loras=1, **OPTIONS, **options)
    lora = jax.tree.map(lambda x: np.asarray(x) + 0.1, engine.model.init_lora(2))
    other.add_lora("a", lora)
    assert abs(dense(engine, lora=lora) - dense(engine)).max() > 2 * tolerance
    np.testing.assert_allclose(paged(other, "a")[0], dense(engine, lora=lora), atol=tolerance)
    np.testing.assert_allclose(dense(other), dense(engine), atol=tolerance)
    hooks = {"capture": "layers.2.mlp_out", "edit": {"layers.0.v": lambda x: -x}}
    _, wanted = engine.model.apply(engine.params, [IDS], **hooks)
    found, wanted = paged(other, **hooks)[1]["layers.2.mlp_out"], wanted["layers.2.mlp_out"][0]
    assert np.linalg.norm(found - wanted) < tolerance / 4 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("decoder", "options", "message"),
    [
        ("gpt2", {}, "a class or a function"),
        (PlainFlax(), {}, "not a built module"),
        (lambda loader: PlainFlax(), {}, "needs a tpullm.layers.Decoder, and got a PlainFlax"),
        (with_mlp(lambda loader: layers.RMSNorm(loader / "norm", 32, 1e-6)), {}, "named 'norm.weight'"),
        (with_mlp(lambda loader: nnx.BatchNorm(32, rngs=nnx.Rngs(0))), {}, "mlp.mean is a BatchStat"),
        (
            with_mlp(lambda loader: [loader.param("spare", 2), jnp.tanh][1]),
            {},
            "'spare' is read from the loader",
        ),
        (tiny, {"hf_overrides": {"a": 1}}, "hf_overrides is for a checkpoint"),
        (tiny, {"max_model_len": 17}, "more than the 16 positions of the Decoder's max_length"),
        (tiny, {"tensor_parallel_size": 3}, r"these can: \[1, 2, 4\]"),
        (tiny, {"deterministic": True}, "reduce_sum"),
        (tiny, {"blocksize": 4}, "block_size"),
    ],
)
def test_refusals(decoder, options, message):
    with pytest.raises(ConfigError, match=message):
        Engine.from_module(decoder, **options)
