"""Models with recurrent layers or shared KV, with everything else that an engine does."""

import jax
import numpy as np
import pytest

from tests.helpers import greedy, tokens
from tests.models import folders, tiny
from tpullm import ConfigError, Engine, RequestError
from tpullm.testing import Scenario, check_engine
from tpullm.testing.parity import check_parity

pytestmark = pytest.mark.oracle
thorough = pytest.mark.thorough

PROMPT = np.random.default_rng(0).integers(3, 131, size=22).tolist()
SHAPE = {"block_size": 4, "num_blocks": 12, "max_num_seqs": 4, "max_num_batched_tokens": 8}


RECURRENT = ["granitemoehybrid", "nemotron_h", "lfm2", "kimi_linear"]


@pytest.fixture(
    scope="module", params=["qwen3_5_text", *(pytest.param(name, marks=thorough) for name in RECURRENT)]
)
def hybrid(request, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("hybrid"), request.param)


def engine_of(folder, **options):
    return Engine(folder, **{"skip_tokenizer_init": True, "check_invariants": True, **SHAPE, **options})


def test_hits_drafts_preemption_and_failures_give_the_solo_tokens(hybrid):
    s = Scenario(hybrid, "mixed", skip_tokenizer_init=True, **SHAPE)
    s.add(PROMPT, n=3, seed=1, temperature=1, max_tokens=14, logprobs=2, ignore_eos=True)
    s.add([*PROMPT[:13], 5, 6, 7], max_tokens=12, prompt_logprobs=1, ignore_eos=True)
    for fault in ("raise_in_select", "reordered", "raise_in_select"):
        s.step(3)
        s.fail(fault)
    s.interrupt(400)
    s.drain()
    stats = s.engine.stats()
    assert stats.num_cached_tokens and stats.num_preemptions
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


def test_a_lost_state_would_show(hybrid, monkeypatch):
    from tpullm.executor import paged

    def forgetful(ragged, states, max_rows, real=paged.state_table):
        return real(ragged, np.column_stack([states[:, 0], 0 * states[:, 1] - 1, states[:, 2]]), max_rows)

    monkeypatch.setattr(paged, "state_table", forgetful)
    with pytest.raises(AssertionError, match="first differ at position 9:"):
        check_parity(hybrid)


def test_a_hybrid_drafts_for_a_hybrid_and_for_no_other(hybrid, tmp_path):
    engine, params = engine_of(hybrid, speculative_config={"model": hybrid}), greedy(16, ignore_eos=True)
    assert tokens(engine, PROMPT, params) == tokens(engine_of(hybrid), PROMPT, params)
    assert engine.stats().draft_acceptance_rate == 1
    with pytest.raises(ConfigError, match="draft model with recurrent layers"):
        engine_of(tiny.save(tmp_path, "llama"), speculative_config={"model": hybrid})


def test_only_layers_with_their_own_kv_take_pages_and_states_do_not_grow(hybrid, tmp_path):
    def caches(folder, length):
        return engine_of(folder, max_model_len=length, num_blocks=None).core.model.executor.pools.types()

    short, long = caches(hybrid, 16), caches(hybrid, 64)
    assert len(short) == 3 and short[0].size < long[0].size
    for few, many in zip(short[1:], long[1:], strict=True):  # longer texts leave more snapshots, of one size
        assert [part.shape[1:] for part in jax.tree.leaves(few)] == [
            part.shape[1:] for part in jax.tree.leaves(many)
        ]
    assert len(caches(tiny.save(tmp_path, "gemma4_text"), 64)) == 5 - 2


@pytest.mark.parametrize("devices", [2, pytest.param(1, marks=thorough)])
def test_gemma_4_with_experts_and_keys_for_values(tmp_path, devices):
    check_parity(tiny.save(tmp_path, "gemma4_text", tiny.GEMMA4_MOE), tensor_parallel_size=devices)


def test_gemma_4_as_it_was_published(tmp_path):
    """Under `text_config`, with the first spelling of its head sizes, and with tensors that go unused."""
    new = tiny.save(tmp_path / "new", "gemma4_text")
    config, tensors = folders.read(new)
    assert config.pop("per_layer_config")
    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    for name in ("language_model.layers.4.self_attn.k_proj.weight", "audio_tower.x", "embed_vision.x"):
        tensors[f"model.{name}"] = np.zeros(1, "f4")
    text = config | {"global_head_dim": 16, "use_bidirectional_attention": "vision"}
    folder = folders.write(tmp_path / "old", {"model_type": "gemma4", "text_config": text}, tensors)
    check_parity(folder, reference=new)
    with pytest.raises(RequestError, match="cannot take prompt_embeds"):
        engine_of(folder).add_request({"prompt_embeds": np.zeros((2, 36), "f4")})


@thorough
def test_qwen_with_fused_experts_and_an_mtp_head(tmp_path):
    new = tiny.save(tmp_path / "new", "qwen3_5_moe_text", save_options={"save_original_format": False})
    config, tensors = folders.read(new)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors
    del config["layer_types"]
    tensors["mtp.fc.weight"] = np.zeros(1, "f4")
    check_parity(
        folders.write(tmp_path / "old", config | {"full_attention_interval": 2}, tensors), reference=new
    )


@thorough
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", *RECURRENT])
@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_a_quantized_engine_agrees_with_its_own_dense_pass(tmp_path, family, quantization):
    folder = tiny.save(tmp_path, family)
    engine = engine_of(folder, quantization=quantization, tensor_parallel_size=2)
    (output,) = engine.generate([PROMPT], greedy(1, prompt_logprobs=0))
    paged = [
        entry[token].logprob for token, entry in zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    ]
    dense = jax.jit(engine.model.logprobs)(engine.params, np.array([PROMPT]), np.ones((1, 22)))
    np.testing.assert_allclose(paged, dense[0], atol=1e-3)


@thorough
@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "granitemoehybrid", "lfm2"]
)
def test_the_harness_finds_no_difference_in_any_bit(tmp_path, family):
    from tests.tiny_tokenizers import write_byte_level_tokenizer

    write_byte_level_tokenizer(
        tiny.save(tmp_path, family, {"vocab_size": 353, "vocab_size_per_layer_input": 353})
    )
    check_engine(tmp_path, max_examples=15, deterministic=True, **SHAPE)
