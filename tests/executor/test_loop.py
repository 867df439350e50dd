"""Several decode steps in one program, on tiny real models, against single steps and NumPy."""

import json

import jax
import numpy as np
import pytest

from tests.helpers import finals, greedy, run
from tests.models import folders, tiny
from tests.models.test_loading import tensors_for
from tests.tiny_models import dense_logprobs
from tests.tiny_vision import PLACEHOLDERS, noise, write_config
from tests.training.adapters import random_lora, write_peft
from tpullm import ConfigError, Engine, SamplingParams, StructuredOutputsParams
from tpullm.executor.loop import PendingLoop
from tpullm.testing import check_engine

SHAPE = {"block_size": 4, "max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 40}
LOOPED = [
    {"temperature": 0},
    {"top_p": 0.8, "top_k": 50, "prompt_logprobs": 1},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": -2.0, "temperature": 0},
    {"frequency_penalty": -0.7, "allowed_token_ids": [5, 6, 300], "logit_bias": {6: 1.5}},
    {"stop_token_ids": list(range(20, 120)), "min_tokens": 3},
]
ON_HOST = [
    {"structured_outputs": StructuredOutputsParams(regex="[a-z]{5}"), "ignore_eos": False},
    {"logits_processors": [lambda _, logits: logits[::-1]]},
]
HOOKED = [{"steering": {1: [0.5] * 40}}, {"capture": ["layers.0.mlp_out"]}]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def completions(engine, kinds, prompt=(5, 6, 7), **options):
    prompts = [list(prompt) if isinstance(prompt, tuple) else prompt] * len(kinds)
    params = [
        SamplingParams(
            **{"max_tokens": 9 + seed % 3, "seed": seed, "logprobs": 2, "ignore_eos": True, **kind}
        )
        for seed, kind in enumerate(kinds)
    ]
    return [output.outputs[0] for output in engine.generate(prompts, params, **options)]


def assert_alike(looped, single, tolerance=1e-4):
    for ours, theirs in zip(looped, single, strict=True):
        assert (ours.token_ids, ours.text, ours.stop_reason) == (
            theirs.token_ids,
            theirs.text,
            theirs.stop_reason,
        )
        assert ours.finish_reason == theirs.finish_reason != "error"
        for own, other in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert list(own) == list(other)
            scores = [[entry[token].logprob for token in own] for entry in (own, other)]
            np.testing.assert_allclose(*scores, rtol=0, atol=tolerance)


def both(model, **options):
    options = {**SHAPE, "check_invariants": True, **options}
    return [Engine(model, num_scheduler_steps=steps, **options) for steps in (4, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, LOOPED + ON_HOST),
        thorough({"kernels": "xla", "max_num_batched_tokens": 4}, LOOPED + ON_HOST),
        thorough({"kernels": "xla", "logprobs_mode": "processed_logprobs"}, LOOPED + ON_HOST + HOOKED),
        thorough({"kernels": "xla", "tensor_parallel_size": 4}, LOOPED + ON_HOST),
        thorough(
            {"kernels": "xla", "tensor_parallel_size": 2, "logprobs_mode": "processed_logprobs"}, LOOPED
        ),
        thorough({"tensor_parallel_size": 2, "quantization": "int8"}, LOOPED + HOOKED),
        thorough({"max_num_seqs": 48, "max_num_batched_tokens": 128}, 6 * (LOOPED + ON_HOST)),
        thorough({"kernels": "xla", "attention_backend": "pallas", "block_size": 16}, LOOPED[:2]),
    ],
)
def test_a_mixed_batch_gets_what_single_steps_give_it(tiny_llama, options, kinds):
    looped, single = both(tiny_llama, **options)
    assert_alike(completions(looped, kinds), completions(single, kinds))


@pytest.mark.slow
@pytest.mark.thorough
def test_deterministic_is_to_the_bit_or_refused(tiny_llama, installed):
    looped, single = both(tiny_llama, deterministic=True, logprobs_mode="processed_logprobs")
    assert_alike(completions(looped, LOOPED), completions(single, LOOPED), tolerance=0)
    with pytest.raises(ConfigError, match="num_scheduler_steps=4 cannot be used with deterministic=True"):
        both(tiny_llama, deterministic=True, kernels="xla")


@pytest.mark.slow
def test_the_loop_agrees_with_numpy_and_stops_when_every_row_has(tiny_llama, monkeypatch):
    engine, steps_run = Engine(tiny_llama, num_scheduler_steps=8, **SHAPE), []
    (output,) = engine.generate([5, 6, 7], greedy(12, logprobs=0, ignore_eos=True))[0].outputs
    ids = output.token_ids
    expected = dense_logprobs(tiny_llama, [5, 6, 7, *ids])[np.arange(2, 14), ids]
    assert [entry[token].logprob for token, entry in zip(ids, output.logprobs, strict=True)] == pytest.approx(
        expected, abs=1e-4
    )

    def collect(pending, corrupt, collect=PendingLoop.collect):
        steps_run.extend(int(part.state.step) for part in pending.launched)
        return collect(pending, corrupt)

    monkeypatch.setattr(PendingLoop, "collect", collect)
    engine.add_request([5, 6, 7], greedy(12, stop_token_ids=[ids[1]]))
    (stopped,) = finals(run(engine)).values()
    assert stopped.outputs[0].token_ids == ids[:2] and steps_run == [2]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, {"kernels": "xla", "tensor_parallel_size": 2}])
def test_adapters_and_nothing_compiles_after_warmup(tiny_llama, tmp_path, options):
    engines, adapter = (
        both(tiny_llama, max_loras=1, **options),
        write_peft(tmp_path, random_lora(tiny_llama, 2, 0)),
    )
    engines[0].warmup()
    for engine in engines:
        engine.add_lora("a", adapter)
    before, kinds = engines[0].stats().num_compilations, LOOPED + ON_HOST
    looped, single = (completions(engine, kinds, lora=["a", None] * 3 + ["a"]) for engine in engines)
    assert_alike(looped, single)
    assert looped[0].token_ids != completions(engines[0], LOOPED[:1])[0].token_ids
    assert engines[0].stats().num_compilations == before


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "gemma4_text", "deepseek_v3", "gpt2"])
def test_windows_experts_and_shared_or_latent_kv(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **tiny.FAMILIES[family]}))
    engines = both(tmp_path, load_format="dummy", skip_tokenizer_init=True, dtype="float32")
    assert_alike(*(completions(engine, LOOPED[:3], tuple(range(3, 20))) for engine in engines))


@pytest.mark.slow
@pytest.mark.thorough
def test_positions_go_on_from_a_picture(tmp_path):
    options = {"load_format": "dummy", "dtype": "float32", "max_model_len": 400, "max_num_batched_tokens": 32}
    prompt = {"prompt": f"a {PLACEHOLDERS['qwen3_vl']}", "multi_modal_data": {"image": noise(24, 36)}}
    engines = both(write_config(tmp_path, "qwen3_vl"), **options)
    assert_alike(*(completions(engine, LOOPED[:2], prompt) for engine in engines), tolerance=1e-5)


@pytest.mark.slow
@pytest.mark.thorough
def test_with_wide_types_enabled(tiny_llama):
    with jax.enable_x64():
        assert_alike(*(completions(engine, LOOPED) for engine in both(tiny_llama, kernels="xla")))


@pytest.mark.slow
@pytest.mark.thorough
def test_the_machine(tiny_llama):
    shape = {"block_size": 4, "num_blocks": 10, "max_num_seqs": 4, "max_num_batched_tokens": 8}
    check_engine(tiny_llama, max_examples=25, num_scheduler_steps=3, **shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        thorough({"kernels": "xla"}),
        thorough({"kernels": "xla", "tensor_parallel_size": 2, "enable_prefix_caching": False}),
        thorough({"kernels": "pallas"}),
    ],
)
@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *map(thorough, ["granitemoehybrid", "lfm2", "kimi_linear"])]
)
def test_recurrent_states_go_through_the_loop_and_a_row_that_stops_leaves_no_wrong_one(
    tmp_path, family, options
):
    config = {"model_type": family, **tiny.FAMILIES[family]}
    folder, prompt = folders.write(tmp_path, config, tensors_for(config)), (5, 6, 7, 8, 9)
    looped, single = both(folder, skip_tokenizer_init=True, dtype="float32", **options)
    ids = completions(single, [{}], prompt)[0].token_ids
    # The first row stops within a loop that would end at a block's edge, while the others keep it running.
    kinds = [{"stop_token_ids": [ids[5]]}, *LOOPED[1:3]]
    outputs = completions(looped, kinds, prompt)
    assert_alike(outputs, completions(single, kinds, prompt))
    assert outputs[0].token_ids == ids[:6] and looped.state().num_steps < 8

    cached = looped.stats().num_cached_tokens
    for output in outputs:  # each goes on from whatever snapshot its sample left
        longer = (*prompt, *output.token_ids, 3, 4, 5)
        assert_alike(completions(looped, [{}], longer), completions(single, [{}], longer))
    assert looped.stats().num_cached_tokens - cached >= 3 * 8 * options.get("enable_prefix_caching", True)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_model_that_drafts_for_itself_in_the_loop_is_always_right(tmp_path, family):
    config = {"model_type": family, **tiny.FAMILIES[family]}
    folder = folders.write(tmp_path, config, tensors_for(config))
    options = {**SHAPE, "skip_tokenizer_init": True, "dtype": "float32", "check_invariants": True}
    engine = Engine(folder, speculative_config={"model": folder, "adaptive": False}, **options)
    engine.warmup()
    compiled, kinds = engine.stats().num_compilations, LOOPED[:2]
    drafted = completions(engine, kinds)
    assert engine.stats().num_compilations == compiled
    assert engine.stats().num_accepted_tokens == engine.stats().num_draft_tokens > 5
    assert_alike(drafted, completions(Engine(folder, **options), kinds))
