"""Indexed attention against transformers, far past its budget, with everything that it has to work with."""

import importlib
from functools import partial

import numpy as np
import pytest

from tests.helpers import greedy
from tests.models import folders, formats
from tests.models.test_deepseek_oracle import PROMPTS, WIDE, logprobs, open_engine
from tests.models.test_draft_heads import assert_drafts, drafting
from tests.models.tiny_indexed import FAMILIES, save
from tests.training import test_gradients_oracle as gradients_oracle
from tests.training.adapters import on_every_target, prompt_logprobs
from tests.training.test_gradients_oracle import assert_gradients_agree, save_gradients, trainable_model
from tests.training.test_trainer_oracle import EXAMPLES, ROUNDING, SGD, backward
from tests.training.trees import gradient_of
from tpullm import SamplingParams
from tpullm.testing import DropOddBlocks
from tpullm.testing.parity import check_parity
from tpullm.training import Trainer

pytestmark = pytest.mark.oracle
thorough = pytest.mark.thorough
IDS = PROMPTS[0]


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return save(tmp_path_factory.mktemp("glm"), "glm_moe_dsa")


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def their_logprobs(folder, ids):
    import torch

    logits = trainable_model(folder)(torch.tensor([ids]), use_cache=False).logits[0, :-1].detach()
    return logits.log_softmax(-1).numpy()[np.arange(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v32", {}),
        ("glm_moe_dsa", {"tensor_parallel_size": 2}),
        pytest.param("deepseek_v32", {"tensor_parallel_size": 2, "kernels": "xla"}, marks=thorough),
        pytest.param("glm_moe_dsa", {"num_scheduler_steps": 3, "block_size": 3}, marks=thorough),
        pytest.param("glm_moe_dsa", {"kernels": "pallas", "max_num_batched_tokens": 64}, marks=thorough),
        pytest.param("glm_moe_dsa", {"kernels": "cuda"}, marks=[thorough, pytest.mark.emulated]),
    ],
    ids=str,
)
def test_parity(tmp_path, family, options):
    check_parity(save(tmp_path, family), prompt_lengths=(45, 3), **{"block_size": 4} | options)


@thorough
@pytest.mark.parametrize("keys", [{"index_topk": 2048}, {"index_topk": 1}, {"index_n_heads": 2}], ids=str)
def test_other_budgets_and_ties(tmp_path, monkeypatch, keys):
    """With two heads a quarter of the scores are 0. transformers can be told to take the earliest."""
    module = modeling("deepseek_v32")
    monkeypatch.setattr(
        module, "select_topk_indices", partial(module.select_topk_indices, deterministic=True)
    )
    check_parity(save(tmp_path, "deepseek_v32", keys))


@thorough
@pytest.mark.parametrize(("family", "other"), [list(FAMILIES), list(FAMILIES)[::-1]])
def test_the_families_differ_only_in_the_indexers_rope(tmp_path, family, other):
    folder = save(tmp_path / "saved", family, {"indexer_types": None})
    keys = {"model_type": other, "indexer_rope_interleave": family == "glm_moe_dsa"}
    check_parity(folders.respelled(folder, tmp_path / "other", **keys), reference=folder)


@thorough
def test_an_override_lets_layers_that_have_an_indexer_share(tmp_path):
    folder = save(tmp_path / "saved", "glm_moe_dsa", {"indexer_types": ["full"] * 4})
    meant = folders.respelled(folder, tmp_path / "meant", indexer_types=["full", "full", "shared", "shared"])
    check_parity(folder, reference=meant, hf_overrides={"indexer_types": None, "index_topk_freq": 4})


@thorough
def test_fp8_as_published(tmp_path):
    """No config lists `weights_proj` among what is left unquantized."""
    config, tensors = folders.read(save(tmp_path / "saved", "deepseek_v32", WIDE))
    scheme, encode = formats.ALL_FORMATS["fp8-block"]
    plain = {name: tensors.pop(name) for name in list(tensors) if "weights_proj" in name}
    for name in [name for name in tensors if name.endswith(("wq_b.weight", "wk.weight"))]:
        tensors[name.replace(".weight", "_proj.weight")] = tensors.pop(name)  # `encoded` takes these alone
    stored, meant = (
        {name.replace("wq_b_proj", "wq_b").replace("wk_proj", "wk"): x for name, x in own.items()} | plain
        for own in formats.encoded(tensors, encode)
    )
    assert stored["model.layers.0.self_attn.indexer.wk.weight"].itemsize == 1
    stored["model.layers.2.self_attn.indexer.k_norm.bias"] = np.zeros(12, np.float32)
    keys = {"quantization_config": scheme | {"scale_fmt": "ue8m0"}, "num_nextn_predict_layers": 1}
    folder = folders.write(tmp_path / "stored", config | keys, stored)
    check_parity(folder, reference=folders.write(tmp_path / "meant", config, meant))


@thorough
@pytest.mark.parametrize("drafts", ["ngram", "model", None])
def test_hits_preemption_forks_drafts_and_the_host_tier_change_nothing(glm, drafts):
    params = SamplingParams(n=2, seed=0, temperature=0.3, max_tokens=20, ignore_eos=True)
    solo = open_engine(glm, enable_prefix_caching=False).generate(PROMPTS, params)
    method = {"ngram": {"method": "ngram", "prompt_lookup_min": 1}, "model": {"model": glm}}.get(drafts)
    speculation = method and method | {"num_speculative_tokens": 2}
    options = {"num_blocks": 15, "max_num_batched_tokens": 8, "kv_offload_bytes": 1 << 22}
    engine = open_engine(glm, speculative_config=speculation, check_invariants=True, **options)
    for _ in range(2):
        outputs = engine.generate(PROMPTS, params)
        for output, alone in zip(outputs, solo, strict=True):
            assert [one.token_ids for one in output.outputs] == [one.token_ids for one in alone.outputs]
    stats = engine.stats()
    assert stats.num_preemptions and bool(stats.num_draft_tokens) == bool(drafts)
    assert outputs[0].num_cached_tokens == 20  # the pool is too small to have kept them


@thorough
def test_mtp_has_an_indexer_of_its_own(glm, tmp_path):
    import torch

    model, (config, tensors) = trainable_model(glm), folders.read(glm)
    # The head's layer, and its last norm, run as a model of one layer.
    keys = {"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["sparse"]}
    head = trainable_model(save(tmp_path / "head", "glm_moe_dsa", keys)).model
    for name, tensor in folders.read(tmp_path / "head")[1].items():
        if name.startswith(("model.layers.0.", "model.norm.")):
            name = name.replace("layers.0.", "layers.4.")  # noqa: PLW2901
            tensors[name.replace("model.norm.", "model.layers.4.shared_head.norm.")] = tensor
    join = np.random.default_rng(0).normal(0, 0.2, (36, 72)).astype("f4")
    own = {"eh_proj": join, "enorm": np.ones(36, "f4"), "hnorm": np.ones(36, "f4")}
    tensors |= {f"model.layers.4.{name}.weight": tensor for name, tensor in own.items()}

    @torch.no_grad()
    def reference(ids, count):
        features = model.model(torch.tensor([ids[:-1]])).last_hidden_state
        for _ in range(count):
            both = model.model.embed_tokens(torch.tensor([ids[1:]])), features
            normed = [torch.nn.functional.rms_norm(x, [36], eps=config["rms_norm_eps"]) for x in both]
            last = head(inputs_embeds=torch.cat(normed, 2) @ torch.tensor(join).T).last_hidden_state[:, -1:]
            features, ids = torch.cat([features, last], 1), [*ids, int(model.lm_head(last).argmax())]
        return ids[-count:]

    folder = folders.write(tmp_path / "both", config, tensors)
    assert_drafts(*drafting(folder, "mtp", skip_tokenizer_init=True, tensor_parallel_size=2), reference)


@thorough
def test_an_indexer_selects_among_the_blocks_that_were_not_dropped(tmp_path):
    """In a model of one layer, that is as though the dropped tokens had never been there."""
    import torch

    folder = save(tmp_path, "deepseek_v32", {"num_hidden_layers": 1})
    model, ours = trainable_model(folder), open_engine(folder, scheduling_policy=DropOddBlocks())
    for position, logprob in enumerate(prompt_logprobs(ours, IDS)):
        kept = [i for i in range(position + 1) if i // 4 not in DropOddBlocks.hidden_from(position // 4)]
        ids = torch.tensor([IDS])[:, kept]
        logits = model(ids, torch.ones_like(ids), position_ids=torch.tensor([kept])).logits[0, -1].detach()
        assert logprob == pytest.approx(float(logits.log_softmax(-1)[IDS[position + 1]]), abs=1e-4)
    assert len(kept) < position


@thorough
@pytest.mark.parametrize(
    ("options", "gap"),
    [
        ({"dtype": "bfloat16"}, 0.05),
        ({"dtype": "float16", "kernels": "xla"}, 0.01),
        ({"kv_cache_dtype": "fp8"}, 0.2),
        ({"quantization": "int8"}, 0.05),
        ({"quantization": "fp8"}, 0.2),
    ],
    ids=str,
)
def test_narrow_numbers_stay_close(tmp_path, options, gap):
    """Unrelated logprobs of this model are over 1 apart. A median, since rounding may change a selection."""
    folder = save(tmp_path, "deepseek_v32")
    assert 0 < np.median(abs(logprobs(open_engine(folder, **options)) - logprobs(open_engine(folder)))) < gap


@thorough
@pytest.mark.parametrize("devices", [1, 2])
def test_patterns_and_edits(glm, devices):
    import torch

    engine, model, ids = open_engine(glm, tensor_parallel_size=devices), trainable_model(glm), np.array([IDS])
    _, captured = engine.model.apply(engine.params, ids, capture=["layers.*.scores", "layers.*.pattern"])
    for index, pattern in enumerate(model(torch.tensor(ids), output_attentions=True).attentions):
        np.testing.assert_allclose(captured[f"layers.{index}.pattern"], pattern.detach(), atol=1e-4)
        scores = torch.tensor(np.asarray(captured[f"layers.{index}.scores"]))
        np.testing.assert_allclose(scores.softmax(-1), pattern.detach(), atol=1e-4)

    # Layer 1 runs twice for its edit, and both times on what layer 0 selected.
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    wanted = model(torch.tensor(ids)).logits[0].detach()
    logits, _ = engine.model.apply(engine.params, ids, edit={"layers.1.pattern": lambda x, _: 2 * x})
    np.testing.assert_allclose(logits[0], wanted, atol=2e-4)
    (output,) = engine.generate([IDS], greedy(1, logprobs=0, edit={"layers.1.z": lambda x, _: 2 * x}))
    ((token, entry),) = output.outputs[0].logprobs[0].items()
    assert entry.logprob == pytest.approx(float(wanted[-1].log_softmax(-1)[token]), abs=2e-4)


@thorough
def test_adapters_new_weights_and_saving(glm, tmp_path):
    engine = open_engine(glm, max_loras=1, max_lora_rank=4, tensor_parallel_size=2)
    lora, ids = on_every_target(engine), np.array([IDS])
    assert "layers.2.self_attn.indexer.wk" in lora
    engine.add_lora("mine", lora)
    engine.export_safetensors(tmp_path / "merged", lora="mine")
    wanted = their_logprobs(tmp_path / "merged", IDS)
    np.testing.assert_allclose(prompt_logprobs(engine, IDS, "mine"), wanted, atol=3e-4)
    np.testing.assert_allclose(
        engine.model.logprobs(engine.params, ids, ids >= 0, lora=lora)[0], wanted, atol=3e-4
    )
    np.testing.assert_allclose(prompt_logprobs(engine, IDS), their_logprobs(glm, IDS), atol=3e-4)

    engine.update_weights(folders.read(tmp_path / "merged")[1])
    engine.save_checkpoint(tmp_path / "saved")
    for one in (engine, open_engine(tmp_path / "saved")):
        np.testing.assert_allclose(prompt_logprobs(one, IDS), wanted, atol=3e-4)


@thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_of_packed_and_padded_rows(tmp_path, family):
    gradients_oracle.test_family(tmp_path, family, 1, FAMILIES[family])


@thorough
@pytest.mark.parametrize("devices", [1, 2])
def test_the_trainer_on_a_forest(glm, tmp_path, devices):
    wanted = backward(model := trainable_model(glm), EXAMPLES)
    save_gradients(model, tmp_path)
    result, gradient = gradient_of(Trainer(open_engine(glm, tensor_parallel_size=devices), SGD), EXAMPLES)
    np.testing.assert_allclose(np.concatenate(result.logprobs), np.concatenate(wanted), atol=3e-4)
    assert_gradients_agree(gradient, tmp_path, devices, ROUNDING)
