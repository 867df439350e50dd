"""Every site of every family, against forward hooks in transformers."""

import jax
import numpy as np
import pytest

from tests.helpers import greedy
from tests.models import tiny
from tpullm import Engine

pytestmark = pytest.mark.oracle

IDS = np.random.default_rng(0).integers(3, 131, size=(2, 13))
ATTENTION = ("self_attn", "attn", "attention", "linear_attn", "mamba", "conv", "mixer")
OUT = ("o_proj", "c_proj", "dense", "out_proj")
MLP = ("mlp", "feed_forward", "mixer")
GATED = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
GATE = "the first half"
COPY = "an input that others read too, so that an edit must write to a copy"


def child(module, *names):
    return next((getattr(module, name) for name in names if getattr(module, name, None) is not None), None)


def hooks_of(model):
    """By site: a module, whether the site is its input, and where that lies in a fused tensor."""
    body, config, found = child(model, "model", "transformer", "gpt_neox"), model.config, {}
    found["embed"] = child(body, "embed_tokens", "wte", "embed_in", "embeddings"), False, None
    found["final_norm"] = (
        child(body, "norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm"),
        False,
        None,
    )
    for index, layer in enumerate(child(body, "layers", "h")):
        attention, mlp = child(layer, *ATTENTION), child(layer, *MLP) or child(layer, "block_sparse_moe")
        before_mlp = child(layer, "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2", "ffn_norm")
        before_attention = child(layer, "input_layernorm", "ln_1", "operator_norm", "norm")
        fused_up = child(mlp, "gate_up_proj", "input_linear")
        up = fused_up or child(mlp, "gate_proj", "w1", "up_proj", "c_fc", "dense_h_to_4h", "fc1")
        own = {
            "attn_in": (before_attention, False, None),
            "mlp_in": (before_mlp or child(layer, "norm"), False, None),
            "mlp_pre": (up, False, GATE if fused_up else None),
            "resid_pre": (layer, True, None),
            "z": (child(attention, *OUT), True, None),
            "attn_out": (child(attention, *OUT), False, None),
            "resid_mid": (mlp if config.model_type in ("olmo2", "olmo3") else before_mlp, True, None),
            "router_logits": (child(mlp, "gate", "router"), False, None),
            "mlp_hidden": (child(mlp, "down_proj", "c_proj", "dense_4h_to_h", "fc2", "w2"), True, None),
            "mlp_out": (mlp, False, None),
            "resid_post": (layer, False, None),
        }
        if config.model_type in ("olmo2", "olmo3", "phi"):  # whose halves have no norm, or share one
            own |= {"attn_in": (attention, COPY, None), "mlp_in": (mlp, COPY, None)}
        for place, kind in enumerate("qkv"):
            fused = child(attention, "c_attn", "query_key_value", "qkv_proj")
            module = fused or child(attention, f"{kind}_proj", f"{kind}_b_proj")
            gated = kind == "q" and config.model_type in GATED
            own[kind] = module, False, place if fused or gated else None
        found |= {f"layers.{index}.{kind}": hook for kind, hook in own.items()}
    return found


def part_of(x, config, place):
    heads = config.num_attention_heads
    if place is None:
        return x
    if place == GATE:
        return x.chunk(2, -1)[0]
    if config.model_type in ("gpt_neox", *GATED):
        return x.view(*x.shape[:2], heads, 3 if config.model_type == "gpt_neox" else 2, -1)[:, :, :, place]
    kv_heads = getattr(config, "num_key_value_heads", heads)
    size = x.shape[-1] // (heads + 2 * kv_heads)
    return x.split([heads * size, kv_heads * size, kv_heads * size], -1)[place]


def run_hooked(model, sites, change=lambda site, x: None):
    """The logits and the sites' values. `change` may write to a value."""
    import torch

    values, handles, hooks = {}, [], hooks_of(model)

    def hook(site, is_input, place):
        def look(x):
            change(site, part_of(x, model.config, place))
            values[site] = part_of(x, model.config, place).clone().numpy()

        def before(module, inputs, options):
            x = inputs[0] if inputs else options.pop("hidden_states")
            look(x := x.clone() if is_input == COPY else x)
            return (x, *inputs[1:]), options

        def after(module, inputs, x):
            look(x[type(module).__name__ == "Llama4Router"] if isinstance(x, tuple) else x)

        return before if is_input else after

    for site in sites:
        module, is_input, place = hooks[site]
        register = module.register_forward_pre_hook if is_input else module.register_forward_hook
        handles.append(register(hook(site, is_input, place), with_kwargs=bool(is_input)))
    with torch.no_grad():
        result = model(torch.tensor(IDS), output_attentions=True, use_cache=False)
    for handle in handles:
        handle.remove()
    return result, values


def opened(folder, family, devices):
    import torch
    from transformers import AutoModelForCausalLM

    tiny.save(folder, family)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    options = {"skip_tokenizer_init": True, "num_blocks": 16, "max_num_batched_tokens": 8}
    return model, Engine(folder, tensor_parallel_size=devices, **options)


IN_CI = {"gpt2": 1, "llama4_text": 2, "qwen3_5_text": 1}
CASES = [
    pytest.param(family, devices, marks=[pytest.mark.thorough] * (IN_CI.get(family) != devices))
    for family, devices in dict.fromkeys([*IN_CI.items(), *((family, 2) for family in tiny.FAMILIES)])
]


@pytest.mark.parametrize(("family", "devices"), CASES)
def test_captures_and_edits(tmp_path, family, devices):
    import torch

    model, engine = opened(tmp_path, family, devices)
    patterns = [site for site in engine.model.sites if site.endswith("pattern")]
    paged = [site for site in engine.model.sites if not site.endswith(("scores", "pattern"))]
    if family == "granitemoehybrid":  # no module gives the sum of its experts and its MLP
        paged = [site for site in paged if not site.endswith("mlp_out")]
    # A hook on a router comes after it has chosen.
    edited = [site for site in paged if not site.endswith("router_logits")]

    def gains(size):
        """One for each number, so that a wrong order shows."""
        return 1 + 0.1 * np.sin(np.arange(size, dtype=np.float32))

    def theirs(site, x):
        shape = x.shape[2:] if x.ndim > 2 else x.shape[1:]
        if site in edited:
            x *= torch.tensor(gains(shape.numel())).view(shape)

    edit = dict.fromkeys(edited, lambda x: x * gains(x[0, 0].size).reshape(x.shape[2:]))
    result, values = run_hooked(model, paged, theirs)
    logits, captured = jax.jit(lambda p: engine.model.apply(p, IDS, capture="*", edit=edit))(engine.params)
    np.testing.assert_allclose(logits, result.logits, atol=1e-3)
    for site, pattern in zip(patterns, result.attentions, strict=True):
        np.testing.assert_allclose(captured[site], pattern, atol=2e-4, err_msg=site)

    outputs = engine.generate(IDS.tolist(), greedy(1, capture=paged, edit=edit))
    assert [output.outputs[0].token_ids[0] for output in outputs] == logits[:, -1].argmax(-1).tolist()
    for site in paged:
        wanted, tolerance = values[site].reshape(captured[site].shape), 1e-4 * abs(values[site]).max()
        np.testing.assert_allclose(captured[site], wanted, atol=tolerance, err_msg=site)
        np.testing.assert_allclose([o.captured[site] for o in outputs], wanted, atol=tolerance, err_msg=site)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_scores_are_what_the_softmax_is_given(tmp_path, monkeypatch, family):
    import torch

    model, engine = opened(tmp_path, family, 2)
    softmax, length, theirs = torch.nn.functional.softmax, IDS.shape[1], []

    def bias(x):
        return np.sin(np.arange(np.prod(x.shape), dtype=np.float32)).reshape(x.shape)

    def hooked_softmax(x, *arguments, **options):
        if x.ndim == 4:  # and not a router's
            scores = x[..., :length]  # without a sink
            scores += torch.tensor(bias(scores))
            theirs.append(np.where(scores.numpy() < -1e30, -np.inf, scores.numpy()))
        return softmax(x, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "softmax", hooked_softmax)
    result, _ = run_hooked(model, [])
    hooks = {"capture": "*.scores", "edit": {"*.scores": lambda x: x + bias(x)}}
    logits, captured = jax.jit(lambda params: engine.model.apply(params, IDS, **hooks))(engine.params)
    np.testing.assert_allclose(logits, result.logits, atol=1e-3)
    for ours, wanted in zip(captured.values(), theirs, strict=True):
        # For gpt-oss, transformers first subtracts each row's largest.
        shift = ours.max(-1, keepdims=True) - wanted.max(-1, keepdims=True) if family == "gpt_oss" else 0
        np.testing.assert_allclose(ours - shift, wanted, atol=1e-3)
