"""Edits that read earlier sites, against the model's own arithmetic, `model.apply` and solo runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.helpers import greedy
from tpullm import Edit, Engine, RequestError
from tpullm.testing import replay

PROMPT, WRITTEN = list(range(5, 18)), "layers.1.mlp_out"
OPTIONS = {"dtype": "float32", "max_model_len": 32, "max_num_batched_tokens": 8, "block_size": 4}


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.thorough)])
def engine(tiny_llama, request):
    options = {"max_num_seqs": 4, "num_blocks": 12, "check_invariants": True, "record": True}
    return Engine(tiny_llama, tensor_parallel_size=request.param, **OPTIONS, **options)


def mixing(reads, gain=1.0):
    """Every site that it reads has its own weight, and the first token is left alone."""

    def mixed(x, read, positions):
        total = sum(gain / count * jnp.tanh(value) for count, value in enumerate(read.values(), 1))
        return jnp.where((positions > 0)[..., None], total, x)

    return {WRITTEN: Edit(mixed, reads)}


def assert_as_apply(engine, output, edit):
    (sample,) = output.outputs
    assert sample.error is None
    ids, num_tokens = [PROMPT + sample.token_ids[:-1]], engine.core.model.vocabulary.num_tokens
    logits, captured = engine.model.apply(engine.params, ids, edit=edit, capture=WRITTEN)
    np.testing.assert_allclose(sample.captured[WRITTEN], captured[WRITTEN][0], atol=1e-4)
    assert sample.token_ids == logits[0, len(PROMPT) - 1 :, :num_tokens].argmax(-1).tolist()


@pytest.mark.thorough
def test_a_transcoder_with_the_mlps_own_weights_undoes_an_ablation(engine, tiny_llama):
    tensors = load_file(f"{tiny_llama}/model.safetensors")
    gate, up, down = (tensors[f"model.layers.1.mlp.{x}_proj.weight"].T for x in ("gate", "up", "down"))

    def transcoder(_, read):
        x = read["layers.1.mlp_in"]
        return jax.nn.silu(x @ gate) * (x @ up) @ down

    ablation = {"layers.1.mlp_pre": jnp.zeros_like}
    edits = None, ablation, ablation | {WRITTEN: Edit(transcoder, reads="layers.1.mlp_in")}
    plain, ablated, undone = (engine.loglikelihood([PROMPT[:9]], [PROMPT[9:]], edit=e)[0] for e in edits)
    np.testing.assert_allclose(undone.logprobs, plain.logprobs, atol=1e-4)
    assert abs(ablated.total - plain.total) > 1e-2
    logits, _ = engine.model.apply(engine.params, [PROMPT], edit=edits[2])
    logprobs = jax.nn.log_softmax(logits[0])[np.arange(8, 12), np.array(PROMPT[9:])]
    np.testing.assert_allclose(logprobs, plain.logprobs, atol=1e-4)


@pytest.mark.slow
def test_each_request_reads_its_own_sites_through_chunks_and_preemption(engine):
    doubled = {"layers.1.mlp_in": lambda x: 2 * x}
    edits = [mixing("layers.*.mlp_in") | doubled, mixing(["embed", "layers.1.attn_in"], 3.0), None]
    params = [greedy(9, edit=edit, capture=WRITTEN, ignore_eos=True) for edit in edits]
    before = engine.stats().num_preemptions
    for output, edit in zip(engine.generate([PROMPT] * 3, params), edits, strict=True):
        assert_as_apply(engine, output, edit)
    assert engine.stats().num_preemptions > before


@pytest.mark.slow
def test_a_site_is_read_as_it_was_edited(engine):
    edit = {
        "layers.1.mlp_in": jnp.ones_like,
        WRITTEN: Edit(lambda _, read: 2 * read["layers.1.mlp_in"], "*1.mlp_in"),
    }
    (output,) = engine.generate([PROMPT], greedy(1, edit=edit, capture=WRITTEN))
    assert list(output.captured) == [WRITTEN] and (output.captured[WRITTEN] == 2).all()


@pytest.mark.slow
def test_kv_is_shared_only_if_the_same_sites_are_read(engine):
    engine.reset_prefix_cache()
    reads = ["layers.0.mlp_in", "layers.0.attn_in", "layers.0.mlp_in"]
    outputs = [engine.generate([PROMPT], greedy(1, edit=mixing(site)))[0] for site in reads]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 12]
    assert replay(engine.trace).state() == engine.state()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            mixing("layers.1.resid_post"),
            f"edit of {WRITTEN} reads layers.1.resid_post, which is not computed",
        ),
        (mixing(WRITTEN), f"reads {WRITTEN}, which is not computed before it"),
        ({"*.mlp_out": Edit(jnp.add, "*.mlp_in")}, "edit of layers.0.mlp_out reads layers.1.mlp_in"),
        (mixing("layers.0.mlp_inn"), "reads names 'layers.0.mlp_inn'.*nearest are 'layers.0.mlp_in'"),
    ],
)
def test_a_wrong_read_is_refused_everywhere(engine, edit, message):
    with pytest.raises(RequestError, match=message):
        engine.add_request(PROMPT, greedy(1, edit=edit))
    with pytest.raises(RequestError, match=message):
        engine.model.apply(engine.params, [PROMPT], edit=edit)


def test_what_only_a_forward_pass_can_read_is_refused_while_generating(engine):
    previous = Edit(lambda x, read: jnp.roll(read["embed"], 1, axis=1), "embed")
    for edit, message in (
        ({WRITTEN: previous}, "token axis"),
        (mixing("*0.pattern"), "0.pattern cannot be had"),
    ):
        with pytest.raises(RequestError, match=message):
            engine.add_request(PROMPT, greedy(1, edit=edit))
    for arguments, message in (((1, "embed"), "an Edit's function"), ((jnp.add, 3), "reads")):
        with pytest.raises(RequestError, match=message):
            Edit(*arguments)


@pytest.mark.thorough
def test_a_gradient_passes_through_what_is_read(engine):
    @jax.jit
    def metric(gain):
        edit = {"layers.0.mlp_pre": lambda x: gain * x, **mixing(["layers.0.mlp_out", "layers.1.mlp_in"])}
        return engine.model.apply(engine.params, [PROMPT], edit=edit)[0][0, -1, 3]

    np.testing.assert_allclose(jax.grad(metric)(1.0), (metric(1.01) - metric(0.99)) / 0.02, rtol=0.02)


@pytest.mark.thorough
def test_drafts(tiny_llama):
    engine = Engine(tiny_llama, speculative_config={"model": tiny_llama, "adaptive": False}, **OPTIONS)
    edit = mixing("layers.*.mlp_in", 0.1)
    (output,) = engine.generate([PROMPT], greedy(9, edit=edit, capture=WRITTEN, ignore_eos=True))
    assert output.metrics.num_draft_tokens
    assert_as_apply(engine, output, edit)
