"""Adapters on experts, routers, tables and towers, as PEFT saves them, against PEFT."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import tiny_vision
from tests.helpers import finals, greedy, run
from tests.models import folders, formats, tiny
from tpullm import CheckpointError, Engine, RequestError
from tpullm.executor.adapters import read_saved

pytestmark = [pytest.mark.oracle, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
thorough = pytest.mark.thorough

PROMPT = np.random.default_rng(0).integers(3, 100, size=9).tolist()
OPTIONS = {"max_lora_rank": 2, "max_num_batched_tokens": 4, "max_num_seqs": 4, "num_blocks": 32}
ALL = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LLAMA4 = EXPERTS | {"target_modules": ["up_proj"]}  # PEFT cannot run an adapter on its router
NEOX = ["embed_in", "embed_out", "lm_head", "dense"]
ONE_STACK = {
    "target_modules": [],
    "target_parameters": ["mlp.experts.down_proj", "q_proj.weight"],
    "rank_pattern": {"experts.down_proj": 1},
    "alpha_pattern": {"q_proj.weight": 7},
}


def save(folder, family, **keys):
    from transformers import AutoConfig, AutoModelForImageTextToText

    if family in tiny.FAMILIES:
        return tiny.save(folder, family, keys)
    if family == "gemma4_moe":
        return tiny.save(folder, "gemma4_text", tiny.GEMMA4_MOE)
    if family != "gemma3":
        tiny_vision.save(folder, family)
        return folder
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.FAMILIES["gemma3_text"] | {"final_logit_softcapping": None}
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    tiny.randomized(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder


def base(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def adapt(model, saved, fields, seed=0):
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "init_lora_weights": False} | fields)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(saved)
    return model


def open_engine(folder, max_loras=3, **options):
    return Engine(folder, max_loras=max_loras, skip_tokenizer_init=True, **OPTIONS, **options)


def assert_mixed_batch_equals(engine, models):
    import torch

    prompt, sampling = PROMPT[:3], greedy(8, logprobs=5, ignore_eos=True)
    names = {engine.add_request(prompt, sampling, lora=name): name for name in models}
    steps = run(engine)
    assert any(len(step.plan.rows) == len(models) for step in steps)
    samples = {name: finals(steps)[request_id].outputs[0] for request_id, name in names.items()}
    assert len({round(sample.cumulative_logprob, 3) for sample in samples.values()}) == len(models)
    for name, sample in samples.items():
        with torch.no_grad():
            logits = models[name](input_ids=torch.tensor([prompt + sample.token_ids])).logits
        for row, entry in zip(logits[0, len(prompt) - 1 : -1].log_softmax(-1), sample.logprobs, strict=True):
            ours = [score.logprob for score in entry.values()]
            np.testing.assert_allclose(ours, row[list(entry)], atol=2e-4, err_msg=str(name))


@pytest.mark.parametrize(
    ("family", "fields", "devices", "kernels"),
    [
        ("qwen3_moe", ALL, 2, "native"),
        pytest.param("gemma3", ALL, 1, "native", marks=thorough),
        pytest.param("qwen3_moe", ALL, 2, "xla", marks=thorough),
        pytest.param("qwen3_moe", ONE_STACK, 1, "native", marks=thorough),
        pytest.param("gpt_oss", ENDS | EXPERTS, 2, "native", marks=thorough),
        pytest.param("llama4_text", LLAMA4, 1, "xla", marks=thorough),
        pytest.param("gemma3_text", ENDS, 2, "xla", marks=thorough),
        pytest.param("qwen3", {"target_modules": ["embed_tokens"]}, 1, "native", marks=thorough),
        pytest.param("qwen3", ENDS | {"ensure_weight_tying": True}, 1, "native", marks=thorough),
        pytest.param("gpt2", {"target_modules": ["wte", "lm_head"]}, 2, "native", marks=thorough),
        pytest.param("gpt_neox", {"target_modules": NEOX}, 1, "native", marks=thorough),
        pytest.param("phi", ENDS, 2, "native", marks=thorough),
        pytest.param("deepseek_v3", ALL, 1, "native", marks=thorough),
        pytest.param("mixtral", ALL, 1, "native", marks=thorough),
        pytest.param("qwen3_5_text", ALL, 2, "native", marks=thorough),
        pytest.param("qwen3_5_moe_text", ALL, 1, "native", marks=thorough),
        pytest.param("gemma4_text", ALL, 2, "native", marks=thorough),
        pytest.param("gemma4_text", ENDS, 1, "native", marks=thorough),
        pytest.param("gemma4_moe", EXPERTS | ALL, 1, "native", marks=thorough),
    ],
    indirect=["kernels"],
)
def test_a_mixed_batch_equals_peft(tmp_path, family, fields, devices, kernels):
    folder = save(tmp_path / "base", family)
    text_only = {"vision_config": None} if family == "gemma3" else None
    engine = open_engine(
        folder, tensor_parallel_size=devices, kernels=kernels.name.split()[0], hf_overrides=text_only
    )
    models, usual = {}, {"target_modules": ["c_attn", "q_proj", "query_key_value", "q_b_proj"]}
    for seed, (name, own) in enumerate({"one": fields, "usual": usual, "two": fields}.items()):
        models[name] = adapt(base(folder), tmp_path / name, own, seed)
        engine.add_lora(name, tmp_path / name)
    assert_mixed_batch_equals(engine, models | {None: base(folder)})


@thorough
@pytest.mark.parametrize(
    ("family", "fields", "devices"),
    [
        ("gpt_oss", ENDS | EXPERTS, 2),
        ("qwen3_moe", ALL, 1),
        ("deepseek_v3", ALL, 2),
        ("llama4_text", LLAMA4, 2),
        ("gemma3_text", ENDS, 1),
    ],
)
def test_logprobs_and_gradients_equal_pefts(tmp_path, family, fields, devices):
    import torch

    folder, ids = save(tmp_path / "base", family), np.array([PROMPT, PROMPT[::-1]])
    model = adapt(base(folder), tmp_path / "values", fields | {"lora_alpha": 2})
    rows = model(input_ids=torch.tensor(ids)).logits[:, :-1].log_softmax(-1)
    expected = rows.gather(2, torch.tensor(ids[:, 1:, None]))[..., 0]
    expected.sum().backward()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data = tensor.grad
    model.save_pretrained(tmp_path / "gradients")

    engine = open_engine(folder, tensor_parallel_size=devices)
    executor = engine.core.model.executor
    # With a scale of 1, reading only moves numbers about, so it puts the gradients in the layout of ours.
    lora, wanted = (
        read_saved(tmp_path / name, executor.model, engine.model._targets, executor._compiler)[0]
        for name in ("values", "gradients")
    )

    def total(lora, params):
        logprobs = engine.model.logprobs(params, ids, ids >= 0, lora=lora)
        return logprobs.sum(), logprobs

    gradients, logprobs = jax.jit(jax.grad(total, has_aux=True))(lora, engine.params)
    np.testing.assert_allclose(logprobs, expected.detach(), atol=2e-4)
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(gradients), jax.tree.leaves(wanted), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * abs(theirs).max(), err_msg=str(path))


@thorough
@pytest.mark.parametrize(
    ("family", "block", "names", "keys"),
    [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"], {"mlp_only_layers": []}),
        (
            "mixtral",
            "block_sparse_moe",
            ["w1", "w3", "w2"],
            {"num_local_experts": 6, "intermediate_size": 20},
        ),
    ],
)
def test_experts_that_were_modules_of_their_own(tmp_path, family, block, names, keys):
    """PEFT writes this for a stand-in with the modules of transformers 4, and converts it on loading."""
    import peft
    from torch import nn

    def expert():
        sizes = dict(zip(names, [(36, 20), (36, 20), (20, 36)], strict=True))
        return nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})

    def layer():
        return nn.ModuleDict({block: nn.ModuleDict({"experts": nn.ModuleList(expert() for _ in range(6))})})

    old = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList(layer() for _ in range(3))})})
    adapt(old, tmp_path / "old", {"target_modules": names})
    folder = save(tmp_path / "base", family, num_hidden_layers=3, **keys)
    engine = open_engine(folder)
    engine.add_lora("old", tmp_path / "old")
    converted = peft.PeftModel.from_pretrained(base(folder), tmp_path / "old")
    assert_mixed_batch_equals(engine, {"old": converted, None: base(folder)})


@thorough
def test_experts_whose_columns_gptq_has_reordered(tmp_path):
    sizes = {"hidden_size": 96, "head_dim": 32, "intermediate_size": 64, "moe_intermediate_size": 64}
    config, tensors = folders.read(save(tmp_path / "base", "qwen3_moe", **sizes))
    scheme, encode = formats.MORE_FORMATS["gptq-4-desc-act"]
    stored, meant = formats.encoded(tensors, encode)
    engine = open_engine(folders.write(tmp_path / "stored", config | {"quantization_config": scheme}, stored))
    reference = folders.write(tmp_path / "meant", config, meant)
    model = adapt(base(reference), tmp_path / "a", ALL)
    engine.add_lora("a", tmp_path / "a")
    assert_mixed_batch_equals(engine, {"a": model, None: base(reference)})


@thorough
@pytest.mark.parametrize("family", tiny_vision.PLACEHOLDERS)
def test_an_adapter_that_changes_the_tower_serves_only_text(tmp_path, family):
    folder = save(tmp_path / "base", family)
    engine = open_engine(folder)
    adapt(base(folder), tmp_path / "trained", ALL)
    engine.add_lora("a", tmp_path / "trained")
    plain, adapted = engine.generate([PROMPT] * 2, greedy(2), lora=[None, "a"])
    assert adapted.outputs != plain.outputs
    pictured = {
        "prompt_token_ids": [engine.core.model.images.placeholder],
        "multi_modal_data": {"image": np.zeros((8, 8), np.uint8)},
    }
    with pytest.raises(RequestError, match="changes the vision tower"):
        engine.add_request(pictured, lora="a")
    adapt(base(folder), tmp_path / "fresh", ALL | {"init_lora_weights": True})
    engine.add_lora("a", tmp_path / "fresh")
    plain, fresh = engine.generate([PROMPT] * 2, greedy(2), lora=[None, "a"])
    assert fresh.outputs == plain.outputs
    assert engine.add_request(pictured, lora="a")


@thorough
def test_square_experts_are_read_only_where_every_version_agrees(tmp_path):
    folder = save(tmp_path / "oss", "gpt_oss", intermediate_size=36)
    engine, model = open_engine(folder), adapt(base(folder), tmp_path / "a", EXPERTS | {"target_modules": []})
    engine.add_lora("a", tmp_path / "a")
    assert_mixed_batch_equals(engine, {"a": model, None: base(folder)})
    folder = save(tmp_path / "qwen", "qwen3_moe", moe_intermediate_size=18)
    adapt(base(folder), tmp_path / "b", ALL)
    with pytest.raises(CheckpointError, match="gate_up_proj' is square"):
        open_engine(folder).add_lora("b", tmp_path / "b")


@thorough
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8"}])
def test_the_saved_tables_must_be_the_models_but_for_rounding(tmp_path, options):
    folder = save(tmp_path / "base", "llama")
    engine = open_engine(folder, tensor_parallel_size=2, **options)
    adapt(base(folder), tmp_path / "a", ENDS)
    engine.add_lora("a", tmp_path / "a")
    weights = shutil.copytree(tmp_path / "a", tmp_path / "b") / "adapter_model.safetensors"
    tensors = load_file(weights)
    tensors["base_model.model.lm_head.base_layer.weight"][-1] *= 1.05
    save_file(tensors, weights)
    with pytest.raises(CheckpointError, match="lm_head.weight .* is not this model's"):
        engine.add_lora("b", tmp_path / "b")
