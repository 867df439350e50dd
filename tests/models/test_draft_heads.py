"""Each head's drafts, against transformers' modules or dense NumPy."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import greedy, tokens
from tests.layers.devices import mesh_of
from tests.models import folders, tiny
from tests.models.dense_heads import QWEN3_VL_LAYER, SLIDING, DenseHead, write_dflash, write_eagle3
from tests.models.test_loading import build, tensors_for
from tests.tiny_models import CONFIG
from tests.tiny_vision import PLACEHOLDERS, noise, write_config
from tpullm import CheckpointError, ConfigError, Engine, SamplingParams, StructuredOutputsParams
from tpullm.executor.sizes import modules_in
from tpullm.layers.linear import Linear
from tpullm.layers.loader import Loader
from tpullm.models.draft_heads import load_dflash
from tpullm.testing import replay
from tpullm.testing.job import DropOddBlocks
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors, StoredTensors

SHAPE = {
    "dtype": "float32",
    "block_size": 4,
    "max_num_batched_tokens": 8,
    "max_num_seqs": 2,
    "max_model_len": 40,
}
PROMPTS = [list(range(3, 16)), [9, 8, 7]]
thorough = pytest.mark.thorough


def drafting(folder, method, head=None, **options):
    """An engine, and a list that gains the tokens and the drafts of each proposal."""
    speculation = {"method": method, "num_speculative_tokens": 3, "adaptive": False}
    speculation |= {"model": head} if head else {}
    engine = Engine(folder, speculative_config=speculation, check_invariants=True, **SHAPE | options)
    drafter, proposals = engine.core.model.head, []
    propose = drafter.propose

    def noted(contexts):
        answers = propose(contexts)
        proposals.extend(
            (c.token_ids, list(own[: c.max_drafts])) for c, own in zip(contexts, answers, strict=True)
        )
        return answers

    drafter.propose = noted
    return engine, proposals


def assert_drafts(engine, proposals, reference):
    engine.generate(PROMPTS, greedy(6, ignore_eos=True))
    checked = [(ids, drafts) for ids, drafts in proposals if drafts]
    assert len(checked) > 4 and len({token for _, drafts in checked for token in drafts}) > 4
    for ids, drafts in checked:
        assert drafts == reference(list(ids), len(drafts))


SPECULATORS_DEFAULTS = {"norm_before_fc": True, "norm_output": True, "layer": SLIDING}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {}),
        ({"fc_norm": True, "norm_output": True}, {}),
        ({"speculators": True, **SPECULATORS_DEFAULTS}, {"tensor_parallel_size": 2}),
        pytest.param({"speculators": True, "layer": QWEN3_VL_LAYER}, {}, marks=thorough),
        pytest.param({"fc_norm": True}, {"kernels": "xla", "tensor_parallel_size": 2}, marks=thorough),
        pytest.param(SPECULATORS_DEFAULTS, {"kernels": "pallas"}, marks=thorough),
    ],
)
def test_eagle3(tiny_llama, tmp_path, layout, options):
    head = write_eagle3(tmp_path, **layout)
    reference = DenseHead(tiny_llama, head, Engine(tiny_llama, **SHAPE)).eagle3
    assert_drafts(*drafting(tiny_llama, "eagle3", head, **options), reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "causal", "options"),
    [
        ({}, [True, False], {}),
        pytest.param({}, [True, False], {"kernels": "xla", "tensor_parallel_size": 2}, marks=thorough),
        pytest.param({}, [True, False], {"kernels": "pallas"}, marks=thorough),
        pytest.param({"speculators": True}, [True, False], {}, marks=thorough),
        pytest.param({"is_causal": True}, [True, True], {}, marks=thorough),
        pytest.param(
            {"speculators": True, "sliding_window_non_causal": True}, [False] * 2, {}, marks=thorough
        ),
    ],
)
def test_dflash_with_a_sliding_layer_on_gemma(tmp_path, layout, causal, options):
    config = CONFIG | {"model_type": "gemma3_text", "head_dim": 8, "tie_word_embeddings": False}
    target = folders.write(tmp_path / "model", config, tensors_for(config))
    head, options = write_dflash(tmp_path / "head", **layout), {"skip_tokenizer_init": True, **options}
    dense = DenseHead(target, head, Engine(target, skip_tokenizer_init=True, **SHAPE))
    gain = 1 if layout.get("speculators") else CONFIG["hidden_size"] ** 0.5
    assert_drafts(*drafting(target, "dflash", head, **options), partial(dense.dflash, gain, causal))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3", pytest.param("dflash", marks=thorough)])
def test_a_head_does_not_see_the_blocks_that_a_policy_drops(tiny_llama, tmp_path, method):
    def dropped(ids):
        blocks = DropOddBlocks.hidden_from((len(ids) - 2) // 4)
        return [4 * block + offset for block in blocks for offset in range(4)]

    head = {"eagle3": write_eagle3, "dflash": write_dflash}[method](tmp_path)
    options = {"scheduling_policy": DropOddBlocks(), "skip_tokenizer_init": True}
    plain = Engine(tiny_llama, **SHAPE, **options)
    engine, proposals = drafting(tiny_llama, method, head, **options)
    dense = DenseHead(tiny_llama, head, plain, dropped)
    reference = dense.eagle3 if method == "eagle3" else partial(dense.dflash, 1, [True, False])
    assert_drafts(engine, proposals, reference)
    assert any(drafts and dropped(ids) for ids, drafts in proposals)

    # The model may choose only among tokens that the head is likely to guess.
    params = SamplingParams(seed=0, max_tokens=20, allowed_token_ids=list(range(2, 300, 3)), temperature=5)
    outputs = [[output.outputs for output in e.generate(PROMPTS, params)] for e in (engine, plain)]
    assert outputs[0] == outputs[1] and engine.stats().num_accepted_tokens


@pytest.mark.slow
@thorough
def test_a_head_follows_a_step_that_is_cut_into_passes_or_stops_at_a_layer(tiny_llama, tmp_path):
    head, prompts = write_eagle3(tmp_path), [list(range(3, 20)), list(range(30, 55))]
    options = {"deterministic": True, "kernels": "xla", "max_num_batched_tokens": 64}
    engine, proposals = drafting(tiny_llama, "eagle3", head, skip_tokenizer_init=True, **options)
    reference = DenseHead(tiny_llama, head, Engine(tiny_llama, **SHAPE)).eagle3
    engine.generate(prompts, greedy(4, ignore_eos=True))
    assert [len(drafts) for _, drafts in proposals[:2]] == [2, 2]
    assert all(drafts == reference(list(ids), len(drafts)) for ids, drafts in proposals if drafts)

    engine, _ = drafting(tiny_llama, "eagle3", head)
    assert len(engine.generate(prompts[0], greedy(0, hidden_states=[0]))[0].hidden_states[0]) == 17


@pytest.mark.parametrize(
    ("keys", "windows", "causal"),
    [
        ({}, [5, None], [True, False]),
        ({"causal": False}, [5, None], [False, False]),
        ({"causal": False, "is_causal": True}, [5, None], [True, True]),
        ({"layer_types": None, "use_swa": True, "swa_window_size": 3}, [3, 3], [False, False]),
        ({"layer_types": None, "use_sliding_window": True, "max_window_layers": 1}, [None, 5], [False, True]),
    ],
)
def test_each_way_to_say_what_a_dflash_layer_sees(tmp_path, keys, windows, causal):
    config = ModelConfig.read(write_dflash(tmp_path, **keys))
    head = load_dflash(build(CONFIG), 3, config, Loader(NoTensors(), mesh_of(1), np.dtype(np.float32)))
    assert [layer.cache_spec.window for layer in head.layers] == windows
    assert [layer.cache_spec.bidirectional is None for layer in head.layers] == causal


@pytest.mark.slow
def test_a_head_changes_no_output_and_compiles_nothing_after_warmup(tiny_llama, tmp_path):
    engine, _ = drafting(tiny_llama, "eagle3", write_eagle3(tmp_path), num_blocks=8, record=True)
    engine.warmup()
    compiled, form = engine.stats().num_compilations, StructuredOutputsParams(regex="[a-c]{9}")
    # The first leaves the model no choice but tokens that the head is likely to guess.
    params = [
        SamplingParams(n=2, seed=0, max_tokens=12, allowed_token_ids=list(range(2, 300, 3)), temperature=5)
    ]
    params += [SamplingParams(seed=1, max_tokens=12, structured_outputs=form)]
    with engine.released_pool():
        engine.update_weights(engine.params)
    assert engine.generate(PROMPTS, params) == Engine(tiny_llama, **SHAPE).generate(PROMPTS, params)
    stats = engine.stats()
    assert stats.num_preemptions and stats.num_cached_tokens and stats.num_compilations == compiled
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens
    assert replay(engine.trace).state() == engine.state()


@pytest.mark.parametrize(
    ("changes", "method", "error", "message"),
    [
        ({"vocab_size": 400}, "eagle3", ConfigError, "for another model: it has 400 tokens"),
        ({"eagle_config": {}}, "eagle3", ConfigError, "outputs of layers"),
        ({"num_hidden_layers": 2}, "eagle3", CheckpointError, "num_hidden_layers"),
        ({"num_aux_hidden_states": 3}, "eagle3", CheckpointError, "num_aux_hidden_states"),
        ({"speculators_model_type": "peagle"}, "eagle3", CheckpointError, "'eagle3'.*'peagle'"),
        ({"eagle_config": {"use_last_layernorm": False}}, "eagle3", CheckpointError, "use_last_layernorm"),
        ({"dflash_config": {"attention_value_scale": 0.6}}, "dflash", CheckpointError, "value_scale"),
        ({"is_neox_style": False}, "dflash", CheckpointError, "is_neox_style"),
        ({}, "dflash", CheckpointError, "block_size"),
        ({}, "mtp", ConfigError, "needs a family with such a head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tiny_llama, tmp_path, changes, method, error, message):
    with pytest.raises(error, match=message):
        drafting(tiny_llama, method, None if method == "mtp" else write_eagle3(tmp_path, **changes))


def test_a_heads_logits_are_capped_and_then_scaled(tmp_path):
    def logits(**keys):
        config = ModelConfig.read(write_dflash(tmp_path, speculators=True, **keys))
        target, loader = build(CONFIG), Loader(StoredTensors(tmp_path), mesh_of(1), np.dtype(np.float32))
        head = load_dflash(target, 3, config, loader)
        return np.asarray(head.logits(target.ends, jnp.ones((1, CONFIG["hidden_size"]))))[0, 2:300:3]

    changed = logits(final_logit_softcapping=2.0, logit_scale=0.25)
    np.testing.assert_allclose(changed, 0.5 * np.tanh(logits() / 2), atol=1e-6)


def test_a_pickled_mask_embedding_is_refused(tiny_llama, tmp_path):
    (write_dflash(tmp_path) / "mask_embedding.pt").touch()
    with pytest.raises(CheckpointError, match="mask_embedding.pt, a pickle"):
        drafting(tiny_llama, "dflash", tmp_path)


AFTER_THE_LAYERS = ("deepseek_v3", "glm4_moe", "glm4_moe_lite")
MTP_NAMES = {
    **{name: {"mtp_block.": "", "post_norm": "shared_head.norm"} for name in AFTER_THE_LAYERS},
    "qwen3_5_text": {
        **{"mtp_block.": "layers.0.", "post_norm": "norm", "eh_proj": "fc"},
        **{"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"},
    },
}


@pytest.mark.oracle
@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[pytest.mark.thorough] * ("glm" in name)) for name in MTP_NAMES]
)
def test_mtp(tmp_path, model_type):
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpLayer

    folder = tiny.save(tmp_path / "model", model_type)
    with pytest.raises(ConfigError, match="mtp head cannot be loaded"):
        drafting(folder, "mtp", skip_tokenizer_init=True)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    body, config, tensors = model.model, *folders.read(folder)
    prefix = f"model.layers.{len(body.layers)}." if model_type in AFTER_THE_LAYERS else "mtp."
    head = tiny.randomized(MtpLayer(model.config, type(body.layers[1]), type(body.norm), layer_idx=1))
    for name, tensor in head.state_dict().items():
        for old, new in MTP_NAMES[model_type].items():
            name = name.replace(old, new)  # noqa: PLW2901
        tensors[prefix + name] = tensor.numpy()

    @torch.no_grad()
    def reference(ids, count):
        features = body(torch.tensor([ids[:-1]])).last_hidden_state
        for _ in range(count):
            positions, embeds = torch.arange(1, len(ids))[None], body.embed_tokens(torch.tensor([ids[1:]]))
            mask = torch.full((1, 1, len(ids) - 1, len(ids) - 1), -torch.inf).triu(1)
            axes = positions if model_type in AFTER_THE_LAYERS else positions.expand(3, 1, -1)
            last = head(embeds, features, body.rotary_emb(embeds, axes), mask, positions, None)[:, -1:]
            features, ids = torch.cat([features, last], 1), [*ids, int(model.lm_head(last).argmax())]
        return ids[-count:]

    engine, proposals = drafting(
        folders.write(tmp_path / "both", config, tensors), "mtp", skip_tokenizer_init=True
    )
    assert_drafts(engine, proposals, reference)
    wanted = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert tokens(engine, PROMPTS[0], greedy(6, ignore_eos=True)) == wanted[0, -6:].tolist()


@pytest.mark.oracle
@pytest.mark.parametrize(
    "options",
    [
        {},
        *(pytest.param(own, marks=thorough) for own in ({"tensor_parallel_size": 2}, {"kernels": "pallas"})),
    ],
)
def test_dflash_on_a_model_whose_every_layer_has_a_window(tmp_path, options):
    import torch
    from transformers import AutoModelForCausalLM, MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

    folder = tiny.save(tmp_path / "model", "mistral")
    model = AutoModelForCausalLM.from_pretrained(folder)
    keys = {"hidden_size": 36, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4}
    keys |= {"num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-5, "block_size": 4}
    keys |= {
        "layer_types": ["full_attention"] * 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 90.0},
    }
    own = {"target_layer_ids": [0, 1], "mask_token_id": 130}
    head = tiny.randomized(MuseGlimmerAssistantModel(MuseGlimmerAssistantConfig(**keys, **own)))
    tensors = {
        name.removeprefix("encoder.").replace("output_norm_enc", "hidden_norm"): tensor.numpy()
        for name, tensor in head.state_dict().items()
    }
    saved = folders.write(tmp_path / "head", keys | {"dflash_config": own}, tensors)
    outputs = []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, x: outputs.append(x))

    @torch.no_grad()
    def reference(ids, count):
        model(torch.tensor([ids[:-1]]))
        block = model.model.embed_tokens(torch.tensor([[ids[-1], *[130] * count]]))
        states = head(block, torch.cat(outputs[-2:], -1), use_cache=False).last_hidden_state
        return model.lm_head(states)[0, 1:].argmax(-1).tolist()

    engine, proposals = drafting(folder, "dflash", saved, skip_tokenizer_init=True, **options)
    engine.warmup()
    compiled = engine.stats().num_compilations
    assert_drafts(engine, proposals, reference)
    assert engine.stats().num_compilations == compiled
    assert [group.window for group in engine.core.model.limits.groups] == [None, 7]


@pytest.mark.hub
@pytest.mark.slow
@thorough
def test_the_example_trains_a_head_that_is_accepted(tmp_path):
    script = Path(__file__).parents[2] / "examples/draft_head.py"
    flags = ["--topics", "4", "--steps", "100", "--tests", "1"]
    shown = subprocess.check_output([sys.executable, script, tmp_path / "head", *flags], text=True)
    assert int(re.search(r"(\d+)% of drafts accepted", shown)[1]) > 5


@thorough
def test_a_head_has_a_quantization_of_its_own(tmp_path):
    folder, options = write_config(tmp_path, "qwen3_5_moe"), SHAPE | {"load_format": "dummy"}
    engine = Engine(folder, speculative_config={"method": "mtp", "quantization": "int8"}, **options)
    model, head = engine.core.model.executor.model, engine.core.model.head.head
    assert [{layer.form.bits for layer in modules_in(part, Linear)} - {None} for part in (model, head)] == [
        set(),
        {8},
    ]
    params = greedy(6, ignore_eos=True)
    assert engine.generate("b", params) == Engine(folder, **options).generate("b", params)
    assert engine.stats().num_draft_tokens


@thorough
@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"data_parallel_size": 2}], ids=str)
def test_mtp_with_experts_and_pictures(tmp_path, options):
    folder, options = (
        write_config(tmp_path, "qwen3_5_moe"),
        {"load_format": "dummy", "max_model_len": 96, **options},
    )
    prompt = {"prompt": PLACEHOLDERS["qwen3_5_moe"] + "a", "multi_modal_data": {"image": noise(16, 16)}}
    (engine, _), params = drafting(folder, "mtp", **options), greedy(6, ignore_eos=True)
    assert engine.generate([prompt, "b"], params) == Engine(folder, **SHAPE | options).generate(
        [prompt, "b"], params
    )
    assert engine.stats().num_draft_tokens
