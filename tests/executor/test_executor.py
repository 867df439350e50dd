"""The engine on a tiny real model, against the same model in NumPy."""

import json
import os
import random
import signal
import threading

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tpullm
from tests.helpers import finals, greedy, run, tokens
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tpullm import ConfigError, Engine, RequestError, SamplingParams, StructuredOutputsParams
from tpullm.testing.faults import Interrupt, interrupted
from tpullm.tools.cli import main

SHAPE = {
    "block_size": 4,
    "num_blocks": 10,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 8,
    "max_model_len": 40,
}
SELDOM = [pytest.mark.slow, pytest.mark.thorough]
PROMPTS = [list(range(5, 22)), [*range(5, 14), 99, 98], [7]]


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(tiny_llama, check_invariants=True, **SHAPE) as engine:
        engine.warmup()
        yield engine


def assert_matches_numpy(engine, folder, tolerance=1e-4):
    outputs = engine.generate(PROMPTS, greedy(12, logprobs=2, prompt_logprobs=1, ignore_eos=True))
    size = engine.tokenizer.vocab_size
    for output in outputs:
        (completion,) = output.outputs
        ids = output.prompt_token_ids + completion.token_ids
        expected = dense_logprobs(folder, ids)
        for position, entry in enumerate(output.prompt_logprobs[1:] + completion.logprobs):
            assert ids[position + 1] in entry
            for token, score in entry.items():
                assert score.logprob == pytest.approx(expected[position, token], abs=tolerance)
                assert (
                    tolerance > 1e-4
                    or score.rank == 1 + (expected[position, :size] > expected[position, token]).sum()
                )
        best = expected[len(output.prompt_token_ids) - 1 : -1, :size].argmax(axis=1)
        assert tolerance > 1e-4 or completion.token_ids == best.tolist()
    assert any(output.metrics.num_preemptions for output in outputs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernels": "xla"},
        pytest.param({"kernels": "xla", "tensor_parallel_size": 4}, marks=SELDOM),
        pytest.param({"attention_backend": "reference"}, marks=pytest.mark.slow),
        pytest.param({"attention_backend": "pallas"}, marks=SELDOM),
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        {"tensor_parallel_size": 4},
        pytest.param({"tensor_parallel_size": 8}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_logprobs_through_chunks_and_preemption(tiny_llama, options):
    assert_matches_numpy(Engine(tiny_llama, **SHAPE, **options), tiny_llama)


@pytest.mark.slow
def test_bfloat16_is_close(tiny_llama):
    assert_matches_numpy(Engine(tiny_llama, dtype="bfloat16", **SHAPE), tiny_llama, tolerance=0.15)


def test_a_split_that_cannot_work_names_those_that_can(tiny_llama):
    with pytest.raises(ConfigError, match=r"tensor_parallel_size=3 cannot work.*\[1, 2, 4, 8\]"):
        Engine(tiny_llama, tensor_parallel_size=3)
    with pytest.raises(ConfigError, match="at most this host's 8 devices"):
        Engine(tiny_llama, tensor_parallel_size=16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 129}, "max_model_len=129 is more than the 128"),
        ({"num_blocks": 2**31 - 1}, "GiB are free"),
        ({"hf_overrides": {"intermediate_size": 2**33}}, "the weights take .* GiB"),
        ({"attention_backend": "flash"}, "'pallas', 'xla', 'reference'"),
    ],
)
def test_what_cannot_be_built_is_refused(tiny_llama, options, message):
    with pytest.raises(ConfigError, match=message):
        Engine(tiny_llama, **options)


def test_nothing_compiles_after_warmup(engine, caplog):
    kinds = [
        greedy(),
        greedy(logprobs=20, prompt_logprobs=3, min_tokens=2),
        greedy(logit_bias={3: 1}, logits_processors=[lambda ids, logits: -logits], repetition_penalty=2),
        SamplingParams(n=3, top_k=5, top_p=0.5, logprobs=0, frequency_penalty=1, bad_words=["the"]),
        SamplingParams(structured_outputs=StructuredOutputsParams(json_object=True)),
        greedy(hidden_states=[0, 1], steering={0: [1] * 40}),
        greedy(steering={1: [1] * 40}, logprobs=1),
    ]
    rng = random.Random(0)
    with jax.log_compiles():
        for _ in range(25):
            params = rng.choices(kinds, k=rng.randint(1, 5))
            engine.generate([rng.choices(range(300), k=rng.randint(1, 20)) for _ in params], params)
            engine.generate({"prompt_embeds": np.ones((rng.randint(1, 20), 40))}, greedy(2))
        assert not caplog.records
        jax.jit(lambda x: x + 1)(0)
        assert caplog.records


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.thorough)]
)
def test_a_fork_that_copies_a_block_compiles_nothing_after_warmup(tiny_llama, options):
    sizes = {"max_num_batched_tokens": 2, "max_num_seqs": 2, "block_size": 8, "num_blocks": 8}
    engine = Engine(tiny_llama, enable_prefix_caching=False, max_model_len=32, **sizes, **options)
    (wanted,) = engine.generate([[5, 6, 7]], greedy(6, ignore_eos=True))
    parent = engine.add_request([5, 6, 7], greedy(6, ignore_eos=True))
    for _ in range(3):
        engine.step()
    engine.warmup()  # its own copy must leave the parent's KV alone
    before = engine.stats().num_compilations
    fork, last = engine.fork(parent, sampling_params=greedy(4, ignore_eos=True)), {}
    while engine.has_unfinished_requests():
        last |= {output.request_id: output.outputs[0].token_ids for output in engine.step()}
    assert last == {parent: wanted.outputs[0].token_ids, fork: wanted.outputs[0].token_ids[2:]}
    assert engine.stats().num_compilations == before


def test_masks_bias_processors_and_penalties_apply_in_order(engine, tiny_llama):
    allowed, bias = list(range(5, 40)), {6: 3.0, 30: 2.0}
    params = greedy(
        10,
        allowed_token_ids=allowed,
        logit_bias=bias,
        logits_processors=[lambda ids, logits: logits - logits.max() + 1],
        repetition_penalty=1.5,
        frequency_penalty=0.3,
        presence_penalty=0.2,
    )
    ids = list(PROMPTS[1])
    for _ in range(10):
        logits = np.full(389, -np.inf)
        logits[allowed] = dense_logprobs(tiny_llama, ids)[-1, allowed] + [bias.get(id_, 0) for id_ in allowed]
        logits += 1 - logits.max()
        for id_ in set(ids):
            count = ids[11:].count(id_)
            logits[id_] = logits[id_] * 1.5 ** -np.sign(logits[id_]) - 0.3 * count - 0.2 * bool(count)
        ids.append(int(logits.argmax()))
    assert tokens(engine, PROMPTS[1], params) == ids[11:]


def test_padding_past_the_tokenizer_is_never_sampled(engine):
    rising = [lambda ids, logits: np.arange(len(logits), dtype=float) * 100]
    for temperature in (0, 1e-30, 1):
        params = SamplingParams(temperature=temperature, max_tokens=1, logits_processors=rising)
        assert tokens(engine, [5], params) == [engine.tokenizer.vocab_size - 1] != [388]


def test_a_token_whose_embedding_is_nan_fails_only_its_request(engine, tmp_path):
    weights = load_file(write_tiny_llama(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][99] = np.nan
    save_file(weights, tmp_path / "model.safetensors")
    poisoned = Engine(tmp_path, check_invariants=True, **SHAPE)
    for _ in range(2):
        bad, *good = poisoned.generate([PROMPTS[1], PROMPTS[0], PROMPTS[2]], greedy(6))
        assert "NaN" in bad.outputs[0].error
        assert [output.outputs[0].token_ids for output in good] == [
            tokens(engine, p, greedy(6)) for p in PROMPTS[::2]
        ]


@pytest.mark.slow
def test_ctrl_c_at_every_line_of_the_executor(engine):
    expected = tokens(engine, [5, 6], greedy(3))
    host = [name for name in os.listdir(tpullm.__path__[0]) if name != "executor"]
    assert "sched" in host
    for line in range(10_000):
        engine.add_request([5, 6], greedy(3), request_id="a")
        engine.step()
        try:
            interrupted(engine.step, line, skip=host)
        except Interrupt:
            assert finals(run(engine))["a"].outputs[0].token_ids == expected
        else:
            break
    run(engine)
    assert line > 50


@pytest.fixture
def hearing_ctrl_c():
    """A job that a shell starts in the background inherits a SIGINT that is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_real_signals(engine, hearing_ctrl_c):
    params = SamplingParams(seed=1, max_tokens=12, logprobs=0)
    expected = [output.outputs[0].token_ids for output in engine.generate(PROMPTS, params)]
    rng, ctrl_c = random.Random(0), [threading.get_ident(), signal.SIGINT]
    for attempt in range(60):
        engine.add_request(PROMPTS[1], params, request_id="bystander")
        with pytest.raises(KeyboardInterrupt):
            for _ in range(3):  # Python drops one that lands in a callback of the garbage collector
                timer = threading.Timer(rng.uniform(0, 0.02), signal.pthread_kill, ctrl_c)
                timer.start()
                while timer.is_alive():
                    engine.generate(PROMPTS, params) if attempt % 2 else list(engine.stream("the", params))
        timer.join()
        assert finals(run(engine))["bystander"].outputs[0].token_ids == expected[1]
    assert [output.outputs[0].token_ids for output in engine.generate(PROMPTS, params)] == expected


def test_chat_and_stream(engine):
    messages = [{"role": "user", "content": "hi"}]
    first, second = engine.chat([messages, messages], greedy(8))
    assert first.prompt == "<s>user: hi</s>\nassistant:" and first.prompt_token_ids.count(0) == 1
    assert "".join(engine.stream(first.prompt_token_ids, greedy(8))) == second.outputs[0].text
    with pytest.raises(RequestError, match="a conversation goes to engine.chat"):
        engine.generate(messages)
    assert "role" in engine.chat([[{"content": "hi"}]], on_error="return")[0].outputs[0].error


def test_generation_config_gives_the_defaults_and_more_eos_ids(engine, tmp_path):
    expected = tokens(engine, [5, 6], greedy(3))
    settings = {"do_sample": False, "eos_token_id": [1, expected[2]]}
    (write_tiny_llama(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    engine = Engine(tmp_path, **SHAPE)
    (output,) = engine.generate([5, 6])[0].outputs
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (expected, "stop", expected[2])
    assert len(tokens(engine, [5, 6], greedy(5, ignore_eos=True))) == 5


def test_dummy_weights_are_seeded_and_close_gives_the_memory_back(tiny_llama, tmp_path):
    def dummy_tokens(seed):
        before = sum(array.nbytes for array in jax.live_arrays())
        with Engine(tmp_path, load_format="dummy", skip_tokenizer_init=True, seed=seed, **SHAPE) as engine:
            made = tokens(engine, [5, 6], greedy(6, ignore_eos=True))
        assert sum(array.nbytes for array in jax.live_arrays()) <= before
        return made

    (tmp_path / "config.json").write_text((tiny_llama / "config.json").read_text())
    assert dummy_tokens(0) == dummy_tokens(0) != dummy_tokens(1)


@pytest.mark.slow
def test_a_draft_model_changes_nothing_and_must_share_the_vocabulary(engine, tiny_llama, tmp_path):
    shorter = write_tiny_llama(tmp_path / "short", max_position_embeddings=24)
    drafted = Engine(tiny_llama, speculative_config={"method": "draft_model", "model": shorter}, **SHAPE)
    params = SamplingParams(seed=2, max_tokens=20, ignore_eos=True)
    assert tokens(drafted, PROMPTS[1], params) == tokens(engine, PROMPTS[1], params)
    assert 5 < drafted.stats().num_accepted_tokens == drafted.stats().num_draft_tokens < 13
    with pytest.raises(ConfigError, match="same vocabulary.*390 tokens, not 389"):
        Engine(tiny_llama, speculative_config={"model": write_tiny_llama(tmp_path / "other", vocab_size=390)})


@pytest.mark.slow
def test_a_models_int4_copy_drafts_for_it(engine, tiny_llama):
    def bits_of(loaded):
        return loaded.executor.model.layers[0].feed_forward.mlp.down.form.bits

    drafted = Engine(tiny_llama, speculative_config={"model": tiny_llama, "quantization": "int4"}, **SHAPE)
    assert (bits_of(drafted.core.model), bits_of(drafted.core.model.draft)) == (None, 4)
    params = SamplingParams(seed=2, max_tokens=20, ignore_eos=True)
    assert tokens(drafted, PROMPTS[1], params) == tokens(engine, PROMPTS[1], params)
    assert drafted.stats().num_accepted_tokens > 5
    for own, bits in (({}, 8), ({"quantization": None}, None)):
        other = Engine(
            tiny_llama, quantization="int8", speculative_config={"model": tiny_llama, **own}, **SHAPE
        )
        assert (bits_of(other.core.model), bits_of(other.core.model.draft)) == (8, bits)


def test_beam_search_finds_the_likeliest_pairs(engine, tiny_llama):
    size = engine.tokenizer.vocab_size
    first = dense_logprobs(tiny_llama, PROMPTS[1])[-1, :size]
    pairs = [
        (first[a] + logprob, [a, b])
        for a in np.argsort(-first)[:3].tolist()
        for b, logprob in enumerate(dense_logprobs(tiny_llama, [*PROMPTS[1], a])[-1, :size])
    ]
    (beams,) = engine.beam_search(PROMPTS[1], beam_width=3, max_tokens=2, ignore_eos=True)
    assert [(pytest.approx(b.cumulative_logprob, abs=1e-4), b.token_ids) for b in beams] == sorted(
        pairs, reverse=True
    )[:3]


def test_the_command_streams_and_explains_its_errors(engine, tiny_llama, capsys):
    assert main(["hi", "--model", str(tiny_llama), "--max-tokens", "5"]) == 0
    assert (
        capsys.readouterr().out
        == engine.chat([{"role": "user", "content": "hi"}], greedy(5))[0].outputs[0].text + "\n"
    )
    assert main(["hi", "--model", "/no/such/folder"]) == 1
    assert "is not a folder" in capsys.readouterr().err
