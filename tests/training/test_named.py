"""update_weights with a checkpoint's names, judged by an engine that loads the same tensors from disk."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers import finals, greedy, run
from tests.models import tiny
from tests.tiny_models import dense_logprobs, write_tiny_llama
from tpullm import ConfigError, Engine

K, NORM, HEAD, TABLE = (
    f"{name}.weight"
    for name in ("model.layers.1.self_attn.k_proj", "model.norm", "lm_head", "model.embed_tokens")
)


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
    caches = jax.tree.leaves(engine._core.model.executor._caches)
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
