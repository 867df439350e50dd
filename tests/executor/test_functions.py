"""The kinds of function that researchers write as edits, on the kinds of engine that they use."""

from functools import partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.executor.test_deterministic import NATIVE_FAMILIES
from tests.helpers import greedy
from tests.models import tiny
from tests.tiny_vision import PLACEHOLDERS, noise, write_config
from tpullm import Engine, RequestError, SamplingParams
from tpullm.executor.functions import trace_edit

PROMPT, SITE, READ = [5, 9, 6, 7], "layers.0.mlp_out", "layers.1.attn_out"


def shifted(vector, x, gain=1.0):
    return x + gain * vector


def noisy(key):
    def edit(x, positions):
        draw = jax.vmap(lambda position: jax.random.normal(jax.random.fold_in(key, position), x.shape[2:]))
        return x + draw(positions.ravel()).reshape(x.shape)

    return edit


def clamped(encoder, feature):
    """As with a sparse autoencoder."""
    return lambda x: x + jax.nn.relu(x @ encoder).at[..., feature].set(40.0) @ encoder.T / 100


def matrix(seed, width):
    return np.random.default_rng(seed).normal(size=(width, 2**15 // width))


def kinds(width):
    """Each makes a function of a seed."""

    def vector(seed):
        return np.random.default_rng(seed).normal(size=width)

    def jitted(seed):
        own = jnp.asarray(vector(seed))
        return jax.jit(lambda x: jnp.clip(x * (seed + 0.5) + own, -9, 9))

    def branching(seed):
        own = jnp.asarray(vector(seed))
        return lambda x: jax.lax.cond(own[0] > 0, lambda: x + own, lambda: x - own)

    def with_derivative(seed):
        own = vector(seed)
        function = jax.custom_vjp(lambda x: x * (seed + 0.5) + own)
        function.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
        return jax.checkpoint(lambda x: function(x) + 1)

    def looping(seed):
        return lambda x: jax.lax.fori_loop(0, jnp.int32(seed + 1), lambda _, x: jnp.tanh(x) + 1, x)

    return {
        "partial": lambda seed: partial(shifted, vector(seed), gain=seed + 1.0),
        "jit": jitted,
        "cond": branching,
        "custom derivative": with_derivative,
        "loop": looping,
        "key": lambda seed: noisy(jax.random.key(seed)),
        "old key": lambda seed: noisy(jax.random.PRNGKey(seed)),
        "constant": lambda seed: lambda x: jnp.full_like(x, seed),
        "large": lambda seed: clamped(matrix(seed % 2, width), seed),
        "large on the device": lambda seed: clamped(jnp.asarray(matrix(seed % 2, width), jnp.bfloat16), seed),
    }


@pytest.mark.parametrize("kind", kinds(8))
def test_functions_that_differ_in_values_alone_have_one_program(kind):
    first, same, other = (trace_edit("it", kinds(8)[kind](seed), (8,), 32) for seed in (1, 1, 2))
    assert first.error is None and first.key == same.key != other.key
    assert first.traced.computation == other.traced.computation


def test_functions_that_differ_in_anything_else_do_not():
    functions = [lambda x: x - x * x, lambda x: x * x - x, lambda x: x**2, lambda x: x**3, jnp.sin, jnp.cos]
    assert len({trace_edit("it", f, (8,), 32).traced.computation for f in functions}) == len(functions)


def test_a_value_that_goes_unused_keeps_its_place_in_the_program():
    first, second = (trace_edit("it", lambda x, i=i: (x + 1, x + 2)[i], (8,), 32) for i in (0, 1))
    assert first.key != second.key and first.traced.computation != second.traced.computation


def test_the_way_that_random_bits_are_drawn_is_part_of_the_program():
    def program(partitionable):
        with jax.threefry_partitionable(partitionable):
            return trace_edit("it", noisy(jax.random.key(0)), (8,), 32).traced.computation

    assert program(True) is program(True) != program(False)


def test_a_large_value_is_held_once_and_read_anew_if_it_can_change():
    encoder = matrix(0, 8).astype("f4")
    first, second = (trace_edit("it", clamped(encoder, feature), (8,), 32) for feature in (1, 2))
    assert first.traced.large is second.traced.large and first.traced.large.values
    encoder[0, 0] += 1
    changed = trace_edit("it", clamped(encoder, 1), (8,), 32)
    assert changed.key != first.key and changed.traced.large is not first.traced.large


def test_large_values_with_equal_bytes_differ_by_shape_and_type():
    flat = np.ones(2**15, "f4")
    tables = [flat.reshape(-1, 8), flat.reshape(-1, 16), flat.view("i4").reshape(-1, 8)]
    functions = [trace_edit("it", lambda x, t=t: x + jnp.asarray(t)[0, :8], (8,), 32) for t in tables]
    for function, table in zip(functions, tables, strict=True):
        (held,) = function.traced.large.values
        assert (held.shape, held.dtype) == (table.shape, table.dtype)


def test_an_array_that_is_jitted_inside_a_branch_is_copied_too():
    vector = np.ones(8, "f4")
    inner = jax.jit(lambda x: x + vector)

    def edit(x):
        return jax.lax.cond(jnp.sin(1.0) > 0, inner, jnp.negative, x)

    before = trace_edit("it", edit, (8,), 32)
    vector += 1
    assert trace_edit("it", edit, (8,), 32).key != before.key
    x, positions = jnp.zeros((1, 1, 8)), jnp.zeros((1, 1), int)
    assert (before.traced.computation.hoisted.run(before.traced.small, x, positions) == 1).all()


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.thorough)])
def engine(tiny_llama, request):
    return Engine(tiny_llama, dtype="float32", max_model_len=32, tensor_parallel_size=request.param)


def assert_as_dense(engine, functions, tolerance=1e-4, lora=None):
    params = [greedy(3, edit={SITE: f}, capture=READ, ignore_eos=True) for f in functions]
    for output, f in zip(
        engine.generate([PROMPT] * len(params), params, lora=lora and "a"), functions, strict=True
    ):
        assert output.outputs[0].error is None
        ids = [PROMPT + output.outputs[0].token_ids[:-1]]
        wanted = engine.model.apply(engine.params, ids, edit={SITE: f}, capture=READ, lora=lora)[1][READ][0]
        assert np.linalg.norm(output.captured[READ] - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [k if k == "large" else pytest.param(k, marks=pytest.mark.thorough) for k in kinds(8)]
)
def test_each_request_gets_its_own_values(engine, kind):
    assert_as_dense(engine, [kinds(engine.hidden_size)[kind](seed) for seed in range(3)])


@pytest.mark.thorough
def test_a_new_mix_of_edited_sites_compiles_nothing(engine):
    sites = ["embed", "layers.0.q", "layers.0.z", "layers.0.resid_post", "layers.1.mlp_out", "final_norm"]
    requests = [greedy(1, edit={site: jnp.sin}) for site in sites]
    for params in requests:
        engine.generate([PROMPT] * 2, params)
    compiled = engine.stats().num_compilations
    for pair in combinations(requests, 2):
        engine.generate([PROMPT] * 2, list(pair))
    engine.generate([PROMPT] * 2, greedy(1, edit=dict.fromkeys(sites, jnp.sin), capture="layers.*.v"))
    assert engine.stats().num_compilations == compiled


@pytest.mark.thorough
def test_an_edit_that_fails_only_at_a_rejected_draft_changes_nothing(tiny_llama):
    class Wrong:
        def propose(self, contexts):
            return [[3] * context.max_drafts for context in contexts]

    options = {"dtype": "float32", "max_model_len": 32, "block_size": 4, "check_invariants": True}
    engine = Engine(tiny_llama, speculative_config={"method": Wrong(), "adaptive": False}, **options)
    row = engine.generate([[3]], greedy(0, capture="embed"))[0].captured["embed"][0]
    edit = {"embed": lambda x: jnp.where((x == row).all(-1, keepdims=True), jnp.nan, x)}
    plain, edited = engine.generate([PROMPT] * 2, [greedy(8, ignore_eos=True, edit=e) for e in (None, edit)])
    assert edited.metrics.num_draft_tokens and edited.outputs[0].token_ids == plain.outputs[0].token_ids


@pytest.mark.thorough
def test_a_capture_inside_a_layer_changes_neither_steering_nor_deep_image_features(tmp_path):
    options = {
        "load_format": "dummy",
        "dtype": "float32",
        "max_model_len": 128,
        "enable_prefix_caching": False,
    }
    engine = Engine(write_config(tmp_path, "qwen3_vl"), **options)
    prompt = {"prompt": f"a{PLACEHOLDERS['qwen3_vl']}b", "multi_modal_data": {"image": noise(32, 32)}}
    fields = {"hidden_states": "all", "steering": {0: np.linspace(-1, 1, engine.hidden_size)}}
    plain, hooked = (engine.generate(prompt, greedy(2, **fields, capture=site))[0] for site in (None, SITE))
    for layer, states in plain.hidden_states.items():
        np.testing.assert_allclose(hooked.hidden_states[layer], states, atol=1e-4)


@pytest.mark.oracle
@pytest.mark.thorough
def test_minus_infinity_rules_an_expert_out(tmp_path):
    engine = Engine(
        tiny.save(tmp_path, "mixtral"), dtype="float32", max_model_len=32, skip_tokenizer_init=True
    )
    site = "layers.0.router_logits"
    hooks = {"edit": {site: lambda x: x.at[..., 0].set(-jnp.inf)}, "capture": [site, READ]}
    (output,) = engine.generate([PROMPT], greedy(0, **hooks))
    _, wanted = jax.jit(partial(engine.model.apply, **hooks))(engine.params, np.array([PROMPT]))
    for name, values in wanted.items():
        np.testing.assert_allclose(output.captured[name], values[0], atol=1e-4)


@pytest.mark.thorough
def test_a_function_of_the_engines_own_weights(engine):
    table = engine.params["ends"]["embedding"]["rows"]["weight"]
    row = table[7]
    functions = [lambda x: x + row, lambda x: jax.nn.softmax(x @ table.T) @ table, lambda x: x + table[7]]
    params = [greedy(3, edit={SITE: function}, capture=READ) for function in functions[::2]]
    outside, inside = (output.captured[READ] for output in engine.generate([PROMPT] * 2, params))
    np.testing.assert_allclose(inside, outside, atol=1e-5)
    if len(table.devices()) > 1 and jax.__version_info__ < (0, 12):
        functions.pop()  # JAX cannot index such an array inside `shard_map`, where `apply` calls an edit
    assert_as_dense(engine, functions)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "bfloat16"}, 0.03),
        ({"dtype": "bfloat16", "kernels": "xla"}, 0.03),
        ({"quantization": "int8"}, 1e-4),
        ({"max_loras": 1}, 1e-4),
        ({"speculative_config": "itself"}, 1e-4),
    ],
)
def test_other_engines(tiny_llama, options, tolerance):
    if "speculative_config" in options:
        options = {"speculative_config": {"model": tiny_llama}}
    engine, lora = Engine(tiny_llama, **{"dtype": "float32", "max_model_len": 32, **options}), None
    if "max_loras" in options:
        engine.add_lora("a", lora := jax.tree.map(lambda x: np.asarray(x) + 0.1, engine.model.init_lora(2)))
    assert_as_dense(
        engine, [kinds(engine.hidden_size)["partial"](seed) for seed in range(2)], tolerance, lora
    )
    assert "speculative_config" not in options or engine.stats().num_draft_tokens

    def metric(params, gain):
        edit = {"layers.*.k": lambda x: x * gain}
        return engine.model.apply(params, [PROMPT], edit=edit, lora=lora)[0][0, -1, 3]

    by_params, by_gain = jax.jit(jax.grad(metric, (0, 1), allow_int=True))(engine.params, 1.0)
    assert np.any(by_params["ends"]["norm"]["weight"]) and np.isfinite(by_gain) and by_gain


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        *(
            pytest.param(options, marks=pytest.mark.thorough)
            for options in (
                {"dtype": "float32"},
                {"dtype": "bfloat16", "quantization": "int8"},
                {"dtype": "float32", "quantization": "int8"},
            )
        ),
    ],
    ids=str,
)
def test_hooks_change_no_bit_of_a_deterministic_neighbour(tiny_llama, options):
    assert_hooks_change_no_bit(tiny_llama, **options)


@pytest.mark.optimized
@pytest.mark.oracle
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_hooks_change_no_bit_in_any_family(tmp_path, family, dtype):
    assert_hooks_change_no_bit(tiny.save(tmp_path, family), dtype=dtype, skip_tokenizer_init=True)


def assert_hooks_change_no_bit(model, **options):
    engine = Engine(model, deterministic=True, enable_prefix_caching=False, max_model_len=32, **options)
    plain = SamplingParams(seed=0, max_tokens=8, logprobs=3, ignore_eos=True)
    sites = [site for site in engine.model.sites if not site.endswith(("scores", "pattern"))]
    hooked = greedy(5, capture=sites, edit=dict.fromkeys(sites, jnp.sin), ignore_eos=True)
    steered = greedy(5, steering={0: [0.5] * engine.core.model.shape.hidden_size}, ignore_eos=True)
    (alone,) = engine.generate([PROMPT], plain)
    for neighbour in (hooked, steered):
        beside, other = engine.generate([PROMPT] * 2, [plain, neighbour])
        assert other.outputs[0].error is None and beside.outputs == alone.outputs


@pytest.mark.optimized
@pytest.mark.slow
def test_deterministic_xla_refuses_hooks_and_takes_what_changes_no_bit(tiny_llama):
    options = {"kernels": "xla", "dtype": "float32", "enable_prefix_caching": False, "max_model_len": 32}
    engine = Engine(tiny_llama, deterministic=True, **options)
    for hook in ({"capture": [SITE]}, {"edit": {SITE: jnp.sin}}):
        with pytest.raises(RequestError, match="capture and edit cannot be used with deterministic=True"):
            engine.add_request(PROMPT, greedy(1, **hook))
    plain = SamplingParams(seed=0, max_tokens=8, logprobs=3, ignore_eos=True)
    others = [greedy(0, hidden_states=[0]), greedy(5, steering={0: [0.5] * 40}, entropy=True)]
    (alone,) = engine.generate([PROMPT], plain)
    beside, harvested, _ = engine.generate([PROMPT] * 3, [plain, *others])
    assert beside.outputs == alone.outputs and len(harvested.hidden_states[0]) == len(PROMPT)
