"""`model.apply` under JAX's transformations, and a trainer that repeats the sampler's choices."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.models import tiny
from tests.tiny_tokenizers import write_byte_level_tokenizer
from tpullm import Engine, RequestError, SamplingParams, StructuredOutputsParams
from tpullm.training import Example, Trainer

IDS = np.array([[5, 6, 7, 8, 9], [0, 0, 3, 4, 5]])
MASK = np.array([[1] * 5, [0, 0, 1, 1, 1]])


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def engine(tiny_llama, request):
    return Engine(tiny_llama, dtype="float32", num_blocks=4, tensor_parallel_size=request.param)


def test_it_agrees_with_logprobs_and_the_lens_with_it(engine):
    model, params = engine.model, engine.params
    logits, captured = model.apply(params, IDS, MASK, capture=["layers.*.resid_post", "layers.0.pattern"])
    assert list(captured) == ["layers.0.pattern", "layers.0.resid_post", "layers.1.resid_post"]
    own = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), IDS[:, 1:, None], 2)[..., 0]
    np.testing.assert_allclose(own * MASK[:, :-1], model.logprobs(params, IDS, MASK), atol=1e-5)
    np.testing.assert_allclose(
        model.unembed(params, captured["layers.1.resid_post"][1, -1]), logits[1, -1], atol=1e-5
    )
    assert not captured["layers.0.pattern"][1, :, 2:, :2].any(), "padding is not attended to"


def test_grad_and_vmap_of_an_edit_give_its_slope(engine):
    def metric(gain):
        edit = {
            "layers.0.scores": lambda x: gain * jnp.where(x > -jnp.inf, x, 0),
            "layers.0.pattern": lambda x: x.at[:, -1].multiply(gain),
            "layers.1.v": lambda x, positions: jnp.where((positions == 1)[..., None, None], gain * x, x),
        }
        return engine.model.apply(engine.params, IDS, MASK, edit=edit)[0][:, -1, 3].sum()

    low, high = jax.jit(jax.vmap(metric))(jnp.array([0.98, 1.02])).tolist()
    slope = float(jax.jit(jax.grad(metric))(1.0))
    assert abs(slope) > 0.01 and slope == pytest.approx((high - low) / 0.04, rel=0.02)


def test_an_edit_of_scores_can_hide_a_key_and_cannot_show_one(engine):
    edit = {"layers.0.scores": lambda x: jnp.zeros_like(x).at[..., 0].set(-jnp.inf)}
    run = jax.jit(lambda p: engine.model.apply(p, IDS, MASK, capture="layers.0.pattern", edit=edit))
    logits, captured = run(engine.params)
    seen = np.tril(np.ones((5, 5))) * MASK[:, None] * (np.arange(5) > 0)
    wanted = seen / seen.sum(-1, keepdims=True).clip(1)
    np.testing.assert_allclose(captured["layers.0.pattern"][:, 1], wanted, atol=1e-6)
    assert np.isfinite(logits).all()


def test_refusals(engine):
    with pytest.raises(RequestError, match="the nearest are 'layers.1.resid_post'"):
        engine.model.apply(engine.params, IDS, capture="layer.1.resid_post")
    with pytest.raises(RequestError, match="the edit of embed returned NoneType"):
        engine.model.apply(engine.params, IDS, edit={"embed": lambda x: None})
    with pytest.raises(RequestError, match="its last axis"):
        engine.model.unembed(engine.params, np.zeros((2, 3)))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its vocabulary is padded, and its weights are large enough to tell tokens apart."""
    folder = tmp_path_factory.mktemp("mixture")
    keys = {"model_type": "qwen3_moe", "vocab_size": 400, "max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(tiny.FAMILIES["qwen3_moe"] | keys))
    write_byte_level_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    options = {"max_num_batched_tokens": 8, "block_size": 4, "num_blocks": 64, "check_invariants": True}
    engine = Engine(folder, load_format="dummy", logprobs_mode="processed_logprobs", **options)
    engine.update_weights(jax.tree.map(lambda x: x * 12 if x.ndim > 1 else x, engine.params))
    return engine


@pytest.mark.slow
def test_a_trainer_repeats_what_was_permitted_and_routed(mixture):
    common = {"record_choices": True, "logprobs": 0, "temperature": 0.7, "seed": 0, "max_tokens": 7}
    grammar = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-f]{3,5}"), n=2, **common)
    start, talks = mixture.conversation([{"role": "user", "content": "say some letters"}]), []
    cuts = ({"top_k": 5}, {"top_p": 0.6})
    for sample, cut in zip(mixture.generate(start, grammar)[0].outputs, cuts, strict=True):
        talk = start.with_output(sample).with_messages([{"role": "user", "content": "and more"}])
        (output,) = mixture.generate(talk, SamplingParams(**common, **cut))
        assert output.num_cached_tokens > len(start.token_ids) - 4
        talks.append(talk.with_output(output.outputs[0]))
    talks.append(start.with_output(mixture.generate(start, SamplingParams(**common))[0].outputs[0]))

    def table(field):
        return np.array([np.pad(field(talk), (48 - len(talk.token_ids), 0)) for talk in talks])

    ids, mask = table(lambda t: t.token_ids), table(lambda t: [1] * len(t.token_ids))
    sampled, counted = table(lambda t: t.logprobs)[:, 1:], table(lambda t: t.loss_mask)[:, 1:]
    choices, params = mixture.model.choices(talks, mask), mixture.params

    def gaps(params, choices):
        return (abs(mixture.model.logprobs(params, ids, mask, 0.7, choices=choices) - sampled) * counted).max(
            1
        )

    assert gaps(params, choices).max() < 1e-4 and gaps(params, None).min() > 0.01
    assert (choices.experts[:, :-1][mask[:, :-1] == 1] >= 0).all()
    other_experts = choices._replace(experts=(choices.experts + 1) % 6)
    assert gaps(params, other_experts).min() > 0.01
    assert max(len(bits) for bits in talks[0].choices.permitted.values()) < 400 // 8

    trainer, examples = Trainer(mixture, optax.sgd(1.0)), list(map(Example.from_conversation, talks))
    rerouted = [replace(x, choices=replace(x.choices, experts=(x.choices.experts + 1) % 6)) for x in examples]
    all_logprobs = trainer.forward(examples + rerouted, temperature=0.7).logprobs
    errors = [abs(got - x.logprobs).max() for got, x in zip(all_logprobs, 2 * examples, strict=True)]
    assert max(errors[:3]) < 1e-4 and min(errors[3:]) > 0.01

    with pytest.raises(RequestError, match="rollout 0 has"):
        mixture.model.choices(talks, np.ones_like(mask))
    with pytest.raises(RequestError, match="record_choices=True"):
        mixture.model.choices([start], mask[:1])
