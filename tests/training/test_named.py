"""update_weights with a checkpoint's names, judged by an engine that loads the same tensors from disk."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import tiny_vision
from tests.helpers import finals, greedy, run
from tests.models import folders, tiny
from tests.models.test_draft_heads import PROMPTS, drafting
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tpullm import ConfigError, Engine

K, NORM, HEAD, TABLE = (
    f"{name}.weight"
    for name in ("model.layers.1.self_attn.k_proj", "model.norm", "lm_head", "model.embed_tokens")
)
NO_TEXT = {"skip_tokenizer_init": True}


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def assert_same(engine, other):
    jax.tree.map(np.testing.assert_array_equal, engine.params, other.params)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(o, marks=pytest.mark.slow)
            for o in ({"tensor_parallel_size": 4}, {"dtype": "bfloat16"})
        ),
    ],
    ids=str,
)
def test_in_part_and_whole(tiny_llama, tmp_path, options):
    engine, new = Engine(tiny_llama, **options), tensors_in(write_tiny_llama(tmp_path, seed=1))
    part = {name: new[name] for name in (K, NORM)}
    for given in (part, new):
        save_file(tensors_in(tiny_llama) | given, tmp_path / "model.safetensors")
        engine.update_weights(given)
        assert_same(engine, Engine(tmp_path, **options))


@pytest.mark.slow
def test_a_quantized_engine_takes_them_whole(tiny_llama, tmp_path):
    engine, new = Engine(tiny_llama, quantization="int8"), tensors_in(write_tiny_llama(tmp_path, seed=1))
    with pytest.raises(ConfigError, match="is missing; a quantized model"):
        engine.update_weights({K: new[K]})
    engine.update_weights(new)
    assert_same(engine, Engine(tmp_path, quantization="int8"))


def test_a_tied_table_may_come_under_either_name_or_both(tmp_path):
    tensors = tensors_in(write_tiny_llama(tmp_path, tie_word_embeddings=True))
    head = tensors.pop(HEAD)
    save_file(tensors, tmp_path / "model.safetensors")
    engine = Engine(tmp_path)
    with pytest.raises(ConfigError, match="one table for both"):
        engine.update_weights({**tensors, HEAD: head})
    for table, names in ((head, [HEAD]), (2 * head, [HEAD, TABLE])):
        engine.update_weights({name: table.copy() for name in names})
        save_file({**tensors, TABLE: table}, tmp_path / "model.safetensors")
        assert_same(engine, Engine(tmp_path))


def test_a_bad_tensor_is_named_and_changes_nothing(tiny_llama):
    engine, ones = Engine(tiny_llama), np.ones(40, np.float32)
    for given, message in (
        ({"model.nrom.weight": ones}, f"did you mean '{NORM}'"),
        ({NORM: ones[1:]}, r"shape \(39,\)"),
        ({NORM: ones * np.nan}, "NaN"),
        ({NORM: ones.astype(int)}, "must hold floats"),
        ({NORM: None}, "array"),
    ):
        with pytest.raises(ConfigError, match=message):
            engine.update_weights({K: 2 * tensors_in(tiny_llama)[K], **given})
    assert_same(engine, Engine(tiny_llama))


def test_a_real_pool_is_kept_and_released(tiny_llama, tmp_path):
    """The head makes no KV, so with a new one the kept KV is exactly what the new model would compute."""
    engine, head = Engine(tiny_llama, block_size=4), tensors_in(write_tiny_llama(tmp_path, seed=1))[HEAD]
    save_file(tensors_in(tiny_llama) | {HEAD: head}, tmp_path / "model.safetensors")
    engine.add_request(list(range(5, 16)), greedy(9, logprobs=0, ignore_eos=True), request_id="a")
    engine.step()
    engine.update_weights({HEAD: head}, keep_kv=True)
    fork = engine.fork("a")
    assert [row.num_tokens for row in engine.step().plan.rows] == [1, 4]
    caches = jax.tree.leaves(engine.core.model.executor._caches)
    with engine.released_pool():
        assert engine.state().waiting and all(array.is_deleted() for array in caches)
    ended = finals(run(engine))
    for output, first in ((ended["a"], 1), (ended[fork], 0)):
        sample, start = output.outputs[0], len(output.prompt_token_ids) - 1
        dense = dense_logprobs(tmp_path, output.prompt_token_ids + sample.token_ids)
        for i, token in list(enumerate(sample.token_ids))[first:]:
            assert sample.logprobs[i][token].logprob == pytest.approx(dense[start + i, token], abs=1e-3)


@pytest.mark.oracle
@pytest.mark.thorough
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_a_half_at_a_time(family, tmp_path):
    import torch

    tiny.save(tmp_path, family)
    engine = Engine(tmp_path, skip_tokenizer_init=True)
    new = {name: 1.5 * tensor for name, tensor in tensors_in(tmp_path).items()}
    save_file(new, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    for half in (0, 1):
        engine.update_weights({name: torch.tensor(new[name]) for name in sorted(new)[half::2]})
    assert_same(engine, Engine(tmp_path, skip_tokenizer_init=True))


@pytest.mark.oracle
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (name not in ("mixtral", "gemma3")))
        for name in (*tiny.FAMILIES, *tiny_vision.CONFIGS)
    ],
)
def test_the_state_dict_of_transformers_gives_its_logits(family, tmp_path):
    """Its names differ from those in its own files, and its experts are fused."""
    import torch
    from transformers import AutoModelForCausalLM

    if family in tiny.FAMILIES:
        model = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "old", family))
    else:
        model = tiny_vision.save(tmp_path / "old", family)
    small = {"num_blocks": 8, "max_model_len": 32, "skip_tokenizer_init": family in tiny.FAMILIES}
    engine, ids = Engine(tmp_path / "old", **small), np.arange(3, 15)[None]
    for tensor in model.parameters():
        tensor.data = 1.1 * tensor.data + 0.01
    state = list(model.state_dict().items())
    for half in (0, 1):
        engine.update_weights(dict(state[half::2]))
    with torch.no_grad():
        expected = model(torch.tensor(ids)).logits
    np.testing.assert_allclose(engine.model.apply(engine.params, ids)[0], expected, atol=5e-4)

    model.save_pretrained(tmp_path / "old")
    tied = {"tie_word_embeddings": model.config.tie_word_embeddings}
    for options in ({}, {"quantization": "int8"}):
        loaded = Engine(tmp_path / "old", **small, **options)
        dummy = Engine(tmp_path / "old", **small, load_format="dummy", hf_overrides=tied, **options)
        dummy.update_weights(dict(state))
        assert_same(dummy, loaded)
        if not options:
            assert_same(engine, loaded)


def test_experts_may_come_fused_or_apart_but_not_both(tmp_path):
    moe = {"model_type": "mixtral", "num_local_experts": 2, "num_hidden_layers": 1}
    write_tiny_llama(tmp_path, **moe)
    Engine(tmp_path, load_format="dummy").export_safetensors(tmp_path / "apart")
    engine, both = Engine(tmp_path / "apart"), np.random.default_rng(0).normal(size=(2, 112, 40)).astype("f4")
    fused, apart = (
        "model.layers.0.mlp.experts.gate_up_proj",
        "model.layers.0.block_sparse_moe.experts.1.w3.weight",
    )
    with pytest.raises(ConfigError, match="both fused and expert by expert"):
        engine.update_weights({fused: both, apart: both[1, 56:]})
    with pytest.raises(ConfigError, match=r"shape \(1, 112, 40\)"):
        engine.update_weights({fused: both[:1]})
    engine.update_weights({fused: both})
    engine.export_safetensors(tmp_path / "new")
    np.testing.assert_array_equal(tensors_in(tmp_path / "new")[apart], both[1, 56:])


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    """A Qwen3.5 whose MTP head has a copy of its one layer, and new values for all of the head's tensors."""
    root, rng = tmp_path_factory.mktemp("mtp"), np.random.default_rng(0)
    one_layer = {"model_type": "qwen3_5_text", "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    config = tiny.FAMILIES["qwen3_5_text"] | one_layer | {"num_key_value_heads": 1}
    (root / "config.json").write_text(json.dumps(config))
    Engine(root, load_format="dummy", **NO_TEXT).export_safetensors(root / "model")
    tensors = tensors_in(root / "model")
    shapes = {name.replace("model.", "mtp."): x.shape for name, x in tensors.items() if ".layers." in name}
    shapes |= {
        f"mtp.{name}.weight": (36,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    shapes["mtp.fc.weight"] = (36, 72)
    old, new = ({name: rng.normal(0, 0.25, s).astype("f4") for name, s in shapes.items()} for _ in range(2))
    return (
        folders.write(root / "old", config, tensors | old),
        folders.write(root / "new", config, tensors | new),
        new,
    )


def test_tensors_that_are_not_run_are_checked_and_saved(with_mtp, tmp_path):
    old_folder, new_folder, head = with_mtp
    engine, fc = Engine(old_folder, **NO_TEXT), head["mtp.fc.weight"]
    for given, message in (
        ({"mtp.fc.weight": fc.T}, r"shape \(72, 36\)"),
        ({"mtp.fc.weight": fc * np.nan}, "NaN"),
        ({"mtp.fc.weight": fc.astype(int)}, "holds int64"),
        ({"mtp.cf.weight": fc}, "did you mean 'mtp.fc.weight'"),
        ({"mtp.fc.weight": fc, NORM: np.ones(3)}, "shape"),
    ):
        with pytest.raises(ConfigError, match=message):
            engine.update_weights(given)
    for folder, given in ((old_folder, {NORM: tensors_in(old_folder)[NORM]}), (new_folder, head)):
        engine.update_weights(given)
        engine.export_safetensors(tmp_path / folder.name)
        np.testing.assert_equal(tensors_in(tmp_path / folder.name), tensors_in(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(own, marks=pytest.mark.thorough)
            for own in (
                {"tensor_parallel_size": 2},
                {"quantization": "int8"},
                {"load_format": "dummy"},
                {"data_parallel_size": 2},
            )
        ),
    ],
    ids=str,
)
def test_an_engine_drafts_with_the_mtp_head_that_it_is_given(with_mtp, options):
    def drafts_of(engine, proposals):
        proposals.clear()
        engine.generate(PROMPTS[:1], greedy(4, ignore_eos=True))
        return list(proposals)

    old_folder, new_folder, head = with_mtp
    engine, proposals = drafting(old_folder, "mtp", **NO_TEXT | options)
    wanted = drafts_of(*drafting(new_folder, "mtp", **NO_TEXT | options | {"load_format": "auto"}))
    engine.update_weights({name: x for name, x in tensors_in(new_folder).items() if name not in head})
    assert drafts_of(engine, proposals) != wanted
    compiled = engine.stats().num_compilations
    engine.update_weights(tensors_in(new_folder))
    assert drafts_of(engine, proposals) == wanted and engine.stats().num_compilations == compiled
