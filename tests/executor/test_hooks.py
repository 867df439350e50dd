"""Captures, edits and transforms while generating, against `model.apply` and solo runs."""

import gc
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import greedy, tokens
from tpullm import Engine, RequestError, SamplingParams
from tpullm.executor import interventions
from tpullm.executor.forward import PagedForward
from tpullm.testing import replay

PROMPT = list(range(5, 18))
SITE = "layers.1.z"


@pytest.fixture(scope="module")
def shared(tiny_llama):
    options = {"max_num_batched_tokens": 8, "max_num_seqs": 4, "block_size": 4, "num_blocks": 12}
    return Engine(
        tiny_llama, dtype="float32", max_model_len=32, check_invariants=True, record=True, **options
    )


@pytest.fixture
def engine(shared):
    shared.reset_prefix_cache()
    return shared


def scaled(gain, start=3):
    return lambda x, positions: jnp.where((positions >= start)[..., None, None], gain * x, x)


def overflowing(position):
    """Make an edit that gives an infinity at one position, and no NaN."""
    return lambda x, positions: (
        x + jnp.where(positions == position, jnp.inf, 0).reshape(*positions.shape, *[1] * (x.ndim - 2))
    )


def unbatchable(x):
    """This traces and lowers, but raises under vmap."""
    return x + jax.ffi.ffi_call("missing", jax.ShapeDtypeStruct((), np.float32))(jnp.float32(1))


def enormous(x):
    return x + jnp.sort(x[..., None] * jnp.arange(2.0**30))[..., 7]


def rbg_noise(x):
    return x + jax.random.normal(jax.random.key(0, impl="rbg"))


def hooked(max_tokens=6, gain=0.5, **fields):
    return greedy(
        max_tokens, **{"capture": [SITE], "edit": {"layers.0.z": scaled(gain)}, "ignore_eos": True, **fields}
    )


def dense(engine, ids, **options):
    logits, captured = engine.model.apply(engine.params, [ids], **options)
    return np.asarray(logits[0]), {site: np.asarray(values[0]) for site, values in captured.items()}


def test_every_sample_of_a_mixed_batch_agrees_with_apply(engine):
    plain = greedy(9, logprobs=0, ignore_eos=True)
    (alone,), before = engine.generate([PROMPT], plain), engine.stats().num_preemptions
    sampled = hooked(9, 2.0, n=2, temperature=1, seed=0)
    *outputs, beside = engine.generate([PROMPT] * 3, [hooked(9), sampled, plain])
    assert engine.stats().num_preemptions > before
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
    assert beside.outputs[0].cumulative_logprob == pytest.approx(
        alone.outputs[0].cumulative_logprob, abs=1e-4
    )
    assert beside.captured is None
    for output, gain in zip(outputs, (0.5, 2.0), strict=True):
        assert output.num_cached_tokens == 0
        for sample in output.outputs:
            ids = PROMPT + sample.token_ids[:-1]
            logits, wanted = dense(engine, ids, capture=SITE, edit={"layers.0.z": scaled(gain)})
            np.testing.assert_allclose(sample.captured[SITE], wanted[SITE], atol=1e-4)
            assert gain == 2 or sample.token_ids == logits[len(PROMPT) - 1 :].argmax(1).tolist()
    assert outputs[0].outputs[0].token_ids != alone.outputs[0].token_ids
    assert replay(engine.trace).state() == engine.state()


def test_kv_is_shared_only_under_an_equal_edit(engine):
    def cached(gain):
        edit = None if gain is None else {"layers.0.z": scaled(gain)}
        return engine.generate([PROMPT], greedy(1, edit=edit))[0].num_cached_tokens

    assert [cached(gain) for gain in (0.5, None, 0.25, 0.5)] == [0, 0, 0, 12]


def test_other_values_layers_and_numbers_of_requests_compile_nothing(engine):
    def run(*vectors, layer):
        params = [
            greedy(
                2,
                edit={f"layers.{layer}.mlp_out": lambda x, v=v: x + float(v[0]) * v},
                capture=f"layers.{layer}.q",
            )
            for v in vectors
        ]
        return engine.generate([PROMPT[:2]] * len(vectors), params), engine.stats().num_compilations

    vectors = np.random.default_rng(0).normal(size=(4, engine.hidden_size)).astype("f4")
    _, compiled = run(vectors[0], vectors[1], layer=0)
    _, compiled = run(vectors[0], layer=0)
    assert run(*vectors, layer=1)[1] == compiled


def test_values_are_taken_when_the_request_is_added(engine):
    gain = np.array(0.5, "f4")
    wanted = tokens(engine, PROMPT, hooked())
    engine.add_request(PROMPT, hooked(gain=gain))
    gain[...] = 1
    steps = [engine.step() for _ in range(7)]
    assert steps[-1].outputs[0].outputs[0].token_ids == wanted


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"edit": {"layers.0.z": lambda x: 1 / 0}}, "its edit of z raised ZeroDivisionError"),
        ({"edit": {"layers.0.z": lambda x: x[..., 0]}}, "must return an array of shape"),
        ({"edit": {"layers.0.z": np.asarray}}, "TracerArrayConversionError"),
        ({"edit": {"layers.0.z": lambda x: jax.pure_callback(abs, jax.typeof(x), x)}}, "calls back"),
        ({"edit": {"layers.0.z": scaled(np.nan, 14)}}, "its edit of layers.0.z gave NaN"),
        ({"edit": {"layers.0.z": overflowing(14)}}, "its edit of layers.0.z gave NaN or an infinity"),
        ({"edit": {"layers.0.z": unbatchable}}, "its edit of layers.0.z could not run: NotImplementedError"),
        ({"edit": {"layers.0.z": enormous}}, "could not run: MemoryError: it needs"),
        ({"edit": {"layers.0.z": rbg_noise}}, "impl='threefry2x32'"),
        ({"logits_transform": unbatchable}, "its logits_transform could not run"),
        ({"logits_transform": rbg_noise}, "impl='threefry2x32'"),
        ({"logits_transform": lambda logits: logits * jnp.nan}, "logits_transform gave NaN"),
        ({"logits_transform": lambda logits: None}, "returned NoneType"),
    ],
)
def test_a_bad_function_ends_its_request_alone(engine, fields, message):
    wanted = tokens(engine, PROMPT, hooked())
    bad, good = engine.generate([PROMPT] * 2, [hooked(**fields), hooked()])
    assert message in bad.outputs[0].error and good.outputs[0].token_ids == wanted


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"capture": "layers.1.mlp_output"}, "the nearest are 'layers.1.mlp_out'"),
        ({"capture": "layers.*.pattern"}, "use engine.model.apply"),
        ({"edit": {"layers.1.scores": jnp.sin}}, "layers.1.scores cannot be had while generating"),
        ({"edit": {"layers.*.z": abs, "layers.0.*": abs}}, "names layers.0.z twice"),
        ({"edit": {"embed": lambda x: x.at[:, 3].add(1)}}, r"token axis.*jnp.where\(\(positions == 3"),
        ({"edit": {"embed": lambda x: x.at[:, -1].add(1)}}, "its edit of embed depends on the token axis"),
        ({"edit": {"embed": 3}}, "a function"),
        ({"record_choices": True, "logit_bias": {1: 2.0}}, "logit_bias also changes"),
    ],
)
def test_refusals(engine, fields, message):
    with pytest.raises(RequestError, match=message):
        engine.add_request(PROMPT, greedy(**fields))


@pytest.mark.parametrize("flat", [np.zeros(36864, "f4"), np.arange(36864, dtype="f4")], ids=["zeros", "ramp"])
def test_arrays_with_equal_bytes_and_other_shapes_are_not_confused(engine, flat):
    tables = flat.reshape(192, 192), flat.reshape(384, 96)
    edits = [{"embed": lambda x, table=table: 0 * x + jnp.asarray(table)[1, :40]} for table in tables]
    outputs = engine.generate([PROMPT[:3]] * 2, [greedy(1, capture="embed", edit=edit) for edit in edits])
    for output, table in zip(outputs, tables, strict=True):
        assert (output.captured["embed"] == table[1, :40]).all()


@pytest.mark.parametrize(
    ("max_tokens", "fields"),
    [
        (0, {"capture": "layers.0.resid_post", "edit": {"layers.0.resid_post": overflowing(2)}}),
        (0, {"capture": SITE, "edit": {"layers.0.z": lambda x: jnp.full_like(x, 3e38)}}),
        (0, {"capture": "layers.0.q", "edit": {"layers.0.z": lambda x: jnp.full_like(x, 3e38)}}),
        (0, {"hidden_states": [1], "steering": {0: [3e38] * 40, 1: [3e38] * 40}}),
        (0, {"prompt_logprobs": 0, "edit": {"final_norm": overflowing(2)}}),
        # No draw reads the last layer's output at position 2, which is in the middle of the first chunk.
        (1, {"edit": {"layers.1.resid_post": overflowing(2)}}),
        (1, {"edit": {SITE: lambda x, positions: jnp.where((positions == 2)[..., None, None], 3e38, x)}}),
    ],
)
def test_an_overflow_ends_its_request_and_leaves_nothing_cached(engine, max_tokens, fields):
    wanted = tokens(engine, PROMPT[:3], hooked())
    engine.reset_prefix_cache()
    bad, good = engine.generate([PROMPT, PROMPT[:3]], [greedy(max_tokens, **fields), hooked()])
    assert bad.outputs[0].finish_reason == "error" and "NaN or an infinity" in bad.outputs[0].error
    assert good.outputs[0].token_ids == wanted
    engine.reset_prefix_cache()
    engine.generate([PROMPT], greedy(max_tokens, **fields))
    assert not engine.state().cached_block_ids


def test_what_lies_past_a_harvests_last_layer_cannot_fail_it(engine):
    harvest = greedy(0, capture="layers.0.z", edit={SITE: overflowing(2)})
    alone, (beside, _) = (
        engine.generate([PROMPT], harvest)[0],
        engine.generate([PROMPT[:3]] * 2, [harvest, hooked()]),
    )
    assert alone.outputs[0].error is None and beside.outputs[0].error is None
    np.testing.assert_allclose(beside.captured["layers.0.z"], alone.captured["layers.0.z"][:3], atol=1e-4)


def test_a_new_mix_of_known_edits_transforms_and_captures_compiles_nothing(engine):
    functions, captures = [jnp.sin, jnp.tanh, jnp.abs], ["layers.0.q", "layers.1.mlp_out", "final_norm"]
    requests = [
        greedy(1, edit={"layers.0.z": f}, logits_transform=f, capture=site)
        for f, site in zip(functions, captures, strict=True)
    ]
    # Each batch has 6 tokens and 2 draws, so only the mix differs.
    alone = [engine.generate([PROMPT[:3]] * 2, params)[0] for params in requests]
    compiled = engine.stats().num_compilations
    for pair in combinations(range(3), 2):
        outputs = engine.generate([PROMPT[:3]] * 2, [requests[index] for index in pair])
        for index, output in zip(pair, outputs, strict=True):
            assert output.outputs[0].token_ids == alone[index].outputs[0].token_ids
            np.testing.assert_allclose(
                output.captured[captures[index]], alone[index].captured[captures[index]], atol=1e-5
            )
    assert engine.stats().num_compilations == compiled


@pytest.mark.slow
def test_a_sweep_keeps_a_bounded_number_of_executables(engine, monkeypatch):
    def num_live_after(powers):
        for power in powers:
            engine.generate(
                [PROMPT[:3]], greedy(1, edit={"embed": lambda x, power=power: jnp.tanh(x) ** power})
            )
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    monkeypatch.setattr(interventions, "SPARE_PROGRAMS", 2)
    engine.core.model.executor._runner.clear()
    settled = num_live_after(range(2, 7))
    assert num_live_after(range(7, 12)) <= settled
    monkeypatch.undo()
    engine.core.model.executor._runner.clear()


def test_harvesting_samples_nothing_and_runs_only_the_layers_it_needs(engine, monkeypatch):
    ids, layers_run, run_layer = list(range(3, 35)), set(), PagedForward.run_layer
    monkeypatch.setattr(
        PagedForward,
        "run_layer",
        lambda self, index, *rest: layers_run.add(index) or run_layer(self, index, *rest),
    )
    _, wanted = dense(engine, ids, capture="*.resid_post")
    (output,) = engine.generate([ids], SamplingParams(max_tokens=0, hidden_states=[0]))
    assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([], "length")
    np.testing.assert_allclose(output.hidden_states[0], wanted["layers.0.resid_post"], atol=1e-4)
    assert layers_run == {0}
    assert engine.generate([ids[:9]], greedy(1))[0].num_cached_tokens == 0, "its later layers have no KV"
    everything, _ = engine.generate(
        [ids, PROMPT[:2]], [SamplingParams(max_tokens=0, hidden_states="all"), greedy()]
    )
    np.testing.assert_allclose(list(everything.hidden_states.values()), list(wanted.values()), atol=1e-4)


def test_a_transform_and_entropies(engine):
    def unlikeliest_at_odd_positions(logits, position):
        return jnp.where(position % 2, -logits, logits)

    params = greedy(
        4, logits_transform=unlikeliest_at_odd_positions, entropy=True, allowed_token_ids=range(3, 40)
    )
    (sample,) = engine.generate([PROMPT], params)[0].outputs
    logits = dense(engine, PROMPT + sample.token_ids[:-1])[0][-4:]
    assert sample.token_ids == (3 + (logits * [[1], [-1], [1], [-1]])[:, 3:40].argmax(1)).tolist()
    logprobs = np.asarray(jax.nn.log_softmax(logits))
    np.testing.assert_allclose(sample.entropies, -(np.exp(logprobs) * logprobs).sum(1), atol=1e-4)
