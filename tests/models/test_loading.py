"""What loading accepts and refuses, without transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.layers.devices import mesh_of
from tests.models import folders, formats, tiny
from tpullm import CheckpointError, ConfigError, Engine, SamplingParams, register_model
from tpullm.bench import roofline
from tpullm.layers.decoder import Decoder
from tpullm.layers.rope import MRope, Rope
from tpullm.models import registry
from tpullm.models.llama import Llama
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors, RandomTensors, StoredTensors

FLOAT32 = np.dtype(np.float32)
EVEN = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96, "moe_intermediate_size": 32}
ATTENTION = "model.layers.0.self_attn."
AWQ = formats.FORMATS["awq"][0]


def config_of(family, **keys):
    return {"model_type": family, **tiny.FAMILIES.get(family, {}), **keys}


def build(config, tensors=None, quantization=None, fp8_cache=False):
    tensors = tensors or NoTensors()
    return registry.build_model(ModelConfig(config), tensors, mesh_of(1), FLOAT32, quantization, fp8_cache)


def tensors_for(config):
    """Random values for every tensor that the model asks for."""
    tensors = {}

    class Recording(RandomTensors):
        def read(self, name, shape, dtype=None):
            return tensors.setdefault(name, super().read(name, shape, dtype))

    build(config, Recording(0, FLOAT32))
    return tensors


def engine(folder, **options):
    return Engine(folder, skip_tokenizer_init=True, max_num_seqs=1, max_num_batched_tokens=2, **options)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("mamba", {}, r"'mamba', and tpullm knows deepseek_v3, .* smolvlm.*register_model\('mamba', cls"),
        ("qwen3moe", {}, "nearest name is 'qwen3_moe'"),
        ("lfm2_moe", {}, "nearest name is 'lfm2'"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "text_model_type .*'mistral4'"),
        ("kimi_k25", {"text_config": {"model_type": "kimi_linear"}}, "text_model_type .*'kimi_linear'"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list"),
        ("minimax_m2", {"partial_rotary_factor": 1.0}, "rotary_dim"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic"}}, "rope_type .*'yarn', got 'dynamic'"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("phi", {"partial_rotary_factor": 0.25}, "RoPE on 3 of a head's 12"),
        ("phi", {"tie_word_embeddings": True}, "head has a bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act"),
        ("llama", {"num_key_value_heads": 4}, "6 query heads cannot share 4"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention .*causal"),
        ("qwen3", {"use_bidirectional_attention": True}, "use_bidirectional_attention .*causal"),
        ("qwen3", {"is_causal": False}, "is_causal .*only causal"),
        ("llama", {"architectures": ["LlamaForCausalLMEagle3"]}, 'draft head.*"eagle3"'),
        ("qwen3", {"architectures": ["DFlashDraftModel"]}, 'draft head.*"dflash"'),
        ("qwen3", {"rope_parameters": {"full_attention": tiny.YARN}}, "one RoPE for all its layers"),
        ("gemma4_text", {"rope_parameters": tiny.YARN}, "sections full_attention and sliding_attention"),
        ("gemma4_text", {"rope_scaling": tiny.YARN}, "no rope_scaling"),
        ("olmo3", {"rope_parameters": tiny.YARN | {"full_attention": {}}}, "yarn scaling that its full"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 2}, "layer_types .*'linear_attention'"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "nothing for layer 1"),
        ("gpt_oss", {"num_experts_per_tok": 7}, "only 6 experts"),
        ("llama4_text", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_refuses_an_option_by_name(family, keys, message):
    with pytest.raises(CheckpointError, match=message):
        build(config_of(family, **keys))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (
            {"quant_method": "hqq"},
            "'awq', 'compressed-tensors', 'fp8', 'gptq', 'modelopt', 'mxfp4', got 'hqq'",
        ),
        (formats.gptq(bits=3)[0], "bits .*3"),
        (formats.gptq(checkpoint_format="marlin")[0], "checkpoint_format .*marlin"),
        (formats.gptq(rotation="hadamard")[0], "rotation .*hadamard"),
        (formats.gptq(dynamic={"+:.*mlp": {"bits": 2}})[0], "bits in .*mlp in dynamic .*2"),
        (formats.gptq(dynamic={".*k_proj": {"group_size": 2}})[0], "self_attn run as one, but differ"),
        (formats.gptq(dynamic={"-:(": {}})[0], "not a regex"),
        (formats.packed(num_bits=3)[0], "num_bits .*3"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo .*NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt .*e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (AWQ | {"version": "gemv"}, "version .*gemv"),
        (AWQ | {"bits": 8}, "bits .*8"),
        (formats.compressed() | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (formats.compressed() | {"format": "pack-quantized"}, "input_activations"),
        (formats.compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (formats.compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (formats.compressed() | {"kv_cache_scheme": {"type": "int"}}, "kv_cache_scheme"),
        (formats.compressed() | {"ignore": ["re:.*k_proj"]}, "only some of the matrices in .*self_attn"),
        (formats.compressed(num_bits=4), "num_bits"),
        (formats.compressed(symmetric=False), "symmetric"),
        (formats.compressed(strategy="group"), "strategy .*'group'"),
    ],
)
def test_refuses_a_scheme_by_name(scheme, message):
    with pytest.raises(CheckpointError, match=message):
        build(config_of("llama", quantization_config=scheme))


@pytest.mark.parametrize(
    ("key", "settings", "scaling"),
    [
        ("rope_scaling", {"type": "mrope"}, None),
        ("rope_parameters", {"type": "mrope", "rope_type": "default"}, None),
        ("rope_scaling", tiny.YARN, tiny.YARN),
    ],
)
def test_mrope_in_consecutive_sections(key, settings, scaling):
    config = ModelConfig({"max_position_embeddings": 64, key: settings | {"mrope_section": [1, 3, 2]}})
    plain = Rope.of(ModelConfig({"max_position_embeddings": 64, "rope_scaling": scaling}), 12, 300)
    assert MRope.sectioned(config, 12, 300, (2, 2, 2)) == MRope(plain, (0, 1, 1, 1, 2, 2))
    with pytest.raises(CheckpointError, match=r"mrope_section .* add up to 8"):
        MRope.sectioned(config, 16, 300, (2, 2, 4))


def test_the_outer_config_names_the_class_and_ties_the_tables():
    text = {"architectures": ["DeepseekV3ForCausalLM"], "tie_word_embeddings": False}
    outer = {"architectures": ["KimiK25ForConditionalGeneration"], "tie_word_embeddings": True}
    assert ModelConfig(outer | {"text_config": text}).values == outer


def by_layer_type(full, sliding_theta):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": sliding_theta}}}


SCALED, UNSCALED = tiny.YARN | {"rope_theta": 300.0, "factor": 8.0}, {"rope_theta": 300.0}


@pytest.mark.parametrize(("family", "sliding_theta"), [("olmo3", 300.0), ("gemma3_text", 10_000.0)])
def test_every_spelling_scales_full_attention_alone(tmp_path, family, sliding_theta):
    def ropes(stored, overrides=None):
        folder = folders.write(tmp_path, config_of(family, **{"rope_parameters": None} | stored), {})
        model = build(ModelConfig.read(folder, overrides).values)
        return [layer.mixer.rope for layer in model.layers], model.max_length

    expected, scaling = ropes(by_layer_type(SCALED, sliding_theta)), tiny.YARN | {"factor": 8.0}
    (sliding, full), max_length = expected
    assert (sliding, max_length) == (Rope.plain(12, sliding_theta), 128) and full.gain > 1
    assert ropes({"rope_parameters": SCALED}) == expected
    assert ropes({"rope_scaling": scaling} | UNSCALED) == expected
    for stored in (by_layer_type(UNSCALED, sliding_theta), {"rope_parameters": UNSCALED}, UNSCALED):
        for key in ("rope_parameters", "rope_scaling"):
            assert ropes(stored, {key: scaling}) == expected
    other_base = by_layer_type(SCALED | {"rope_theta": 7.0}, 7.0 if family == "olmo3" else sliding_theta)
    assert ropes(other_base, {"rope_theta": 300.0}) == expected


def test_refuses_to_quantize_twice():
    with pytest.raises(ConfigError, match=r"quantization='int8' .* already quantized with awq"):
        build(config_of("llama", quantization_config=AWQ), quantization="int8")


@pytest.mark.parametrize(
    "scheme",
    [
        formats.compressed() | {"ignore": ["re:.*self_attn"]},
        AWQ | {"modules_to_not_convert": ["self_attn", "mlp.gate"]},
        formats.compressed() | {"ignore": ["re:model.language_model.layers.0.self_attn"]},
        formats.gptq(dynamic={r"-:.*\.self_attn\.": {}})[0],
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["model.layers.0.self*"]},
    ],
)
def test_listed_modules_stay_unquantized(scheme):
    layer = build(config_of("llama", **EVEN, quantization_config=scheme)).layers[0]
    assert layer.mixer.attention.qkv.weight.dtype == FLOAT32
    assert layer.feed_forward.mlp.gate_up.weight.dtype.itemsize == 1


@pytest.mark.parametrize(
    ("scheme", "name", "tensor", "message"),
    [
        (None, "mlp.experts.5.up_proj.weight", None, "has no tensor"),
        (None, "mlp.experts.6.up_proj.weight", np.zeros(3, np.float32), "tensors that its config"),
        (None, "self_attn.q_norm.weight", np.zeros(3, np.float32), r"shape \(3,\).*\(12,\)"),
        (None, "self_attn.q_proj.weight", np.zeros((72, 36), formats.FP8), "stored as float8"),
        (formats.compressed(), "self_attn.q_proj.weight", np.zeros((72, 36), np.int8), "stored as int8"),
        (formats.compressed(), "self_attn.q_proj.weight_scale", None, "has no tensor"),
    ],
)
def test_names_a_wrong_tensor(tmp_path, scheme, name, tensor, message):
    config = config_of("qwen3_moe", quantization_config=scheme)
    tensors = tensors_for(config) | {f"model.layers.0.{name}": tensor}
    folders.write(tmp_path, config, {name: t for name, t in tensors.items() if t is not None})
    with pytest.raises(CheckpointError, match=message) as raised:
        engine(tmp_path)
    assert name[-12:] in str(raised.value)


@pytest.mark.parametrize("fp8_cache", [True, False])
@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_cache_scales_reach_attention_only_with_an_fp8_cache(tmp_path, names, fp8_cache):
    config, seen = config_of("llama"), []
    scales = {
        ATTENTION + names[0]: np.array([0.5], np.float32),
        ATTENTION + names[1]: np.array(3, np.float16),
    }
    stored = StoredTensors(folders.write(tmp_path, config, tensors_for(config) | scales))
    mixer = build(config, stored, fp8_cache=fp8_cache).layers[0].mixer

    def attend(q, k, v, params):
        seen.append((params.k_scale, params.v_scale))
        return q

    jax.eval_shape(lambda x: mixer.attention(x, None, attend), jnp.zeros((2, 36)))
    assert seen == [(0.5, 3) if fp8_cache else (None, None)]
    assert stored.unread == []


def test_refuses_a_cache_scale_of_zero(tmp_path):
    config = config_of("llama")
    folders.write(tmp_path, config, tensors_for(config) | {ATTENTION + "k_scale": np.zeros((), np.float32)})
    with pytest.raises(CheckpointError, match=r"k_scale' is 0\.0"):
        engine(tmp_path, kv_cache_dtype="fp8")


@pytest.mark.parametrize("name", [*formats.FORMATS, "mxfp4"])
def test_random_weights_have_the_planned_types_and_ordinary_sizes(name):
    family, scheme = (
        ("gpt_oss", {"quant_method": name}) if name == "mxfp4" else ("qwen3_moe", formats.FORMATS[name][0])
    )
    config = config_of(family, **EVEN, num_hidden_layers=1, quantization_config=scheme)
    planned, model = build(config), build(config, RandomTensors(0, FLOAT32))
    assert jax.tree.structure(planned) == jax.tree.structure(model)
    for plan, leaf in zip(jax.tree.leaves(planned), jax.tree.leaves(model), strict=True):
        assert (plan.shape, plan.dtype) == (leaf.shape, leaf.dtype)
    weights = jax.jit(lambda gate: gate(jnp.eye(64), 0))(model.layers[0].feed_forward.mlp.experts.gate)
    assert 0.01 < np.std(np.asarray(weights)) < 0.04


@pytest.mark.parametrize("name", formats.MORE_FORMATS)
def test_the_plan_has_the_types_of_stored_and_of_random_weights(tmp_path, name):
    (scheme, encode), plain = formats.MORE_FORMATS[name], config_of("llama", **EVEN, num_hidden_layers=1)
    config = plain | {"quantization_config": scheme}
    stored = StoredTensors(folders.write(tmp_path, config, formats.encoded(tensors_for(plain), encode)[0]))
    planned, *others = (
        [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(build(config, tensors))]
        for tensors in (NoTensors(), stored, RandomTensors(0, FLOAT32))
    )
    assert others == [planned, planned] and stored.unread == []


def test_nvidias_own_file_makes_a_checkpoint_quantized(tmp_path):
    config = config_of("llama", **EVEN, num_hidden_layers=1)
    folders.write(tmp_path, config, formats.encoded(tensors_for(config), formats.fp8_tensor)[0])
    unquantized = roofline(tmp_path, "v6e:1", dtype="bfloat16").model.token_weights[0]
    file, settings = tmp_path / "hf_quant_config.json", {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    file.write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}))
    sized = roofline(tmp_path, "v6e:1", dtype="bfloat16").model.token_weights[0]
    assert sized.num_weights == unquantized.num_weights and sized.num_bytes < 0.6 * unquantized.num_bytes
    with engine(tmp_path) as loaded:
        assert formats.FP8 in [leaf.dtype for leaf in jax.tree.leaves(loaded.params)]
        with pytest.raises(ConfigError, match="a quantized model cannot be saved"):
            loaded.save_checkpoint(tmp_path / "saved")
    file.write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with pytest.raises(CheckpointError, match="quant_algo in hf_quant_config.json .*W4A8_AWQ"):
        engine(tmp_path)


def test_text_config_is_lifted_and_can_be_overridden(tmp_path):
    text = {
        "model_type": "llama4_text",
        "eos_token_id": 1,
        "head_dim": 8,
        "vocab_size": 9,
        "dtype": "bfloat16",
    }
    folders.write(tmp_path, {"model_type": "llama4", "eos_token_id": [1, 5], "text_config": text}, {})
    config = ModelConfig.read(tmp_path, {"head_dim": 4, "text_config": {"vocab_size": 7}})
    assert config.values == text | {
        "text_model_type": "llama4_text",
        "model_type": "llama4",
        "eos_token_id": [1, 5],
        "head_dim": 4,
        "vocab_size": 7,
    }


@pytest.mark.parametrize(("keys", "window"), [({}, 4096), ({"sliding_window": None}, None)])
def test_a_null_window_is_not_an_absent_one(keys, window):
    config = config_of("llama", model_type="mistral", **keys)
    assert build(config).layers[0].mixer.attention.spec.window == window


def test_a_registered_family_generates(tmp_path, monkeypatch):
    class Mute(Llama):
        def load_ends(self, config, at, tables):
            ends = super().load_ends(config, at, tables)
            ends.soft_cap = 1e-6
            return ends

    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    register_model("mute", Mute)
    config = config_of("llama", model_type="mute")
    with engine(folders.write(tmp_path, config, tensors_for(config))) as mute:
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0, detokenize=False)
        (output,) = mute.generate({"prompt_token_ids": [3, 4]}, params)
    assert output.outputs[0].cumulative_logprob == pytest.approx(-np.log(131), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "cls"), [("", Llama), (3, Llama), ("x", dict), ("x", Decoder), ("x", print)]
)
def test_register_model_refuses_bad_arguments(model_type, cls):
    with pytest.raises(ConfigError, match="must be"):
        register_model(model_type, cls)
