"""A small Llama checkpoint written without PyTorch, and the same model in plain NumPy."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.tiny_tokenizers import write_byte_level_tokenizer

CONFIG = {
    "model_type": "llama",
    "vocab_size": 389,  # more than the tokenizer has
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "eos_token_id": 1,
}


def write_tiny_llama(folder, seed=0, **changes):
    config, rng = CONFIG | changes, np.random.default_rng(seed)
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    q, kv = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    shapes = {"model.embed_tokens": (vocab, hidden), "lm_head": (vocab, hidden), "model.norm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        for name, shape in {
            "self_attn.q_proj": (q, hidden),
            "self_attn.k_proj": (kv, hidden),
            "self_attn.v_proj": (kv, hidden),
            "self_attn.o_proj": (hidden, q),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
        }.items():
            shapes[f"model.layers.{layer}.{name}"] = shape
    folder.mkdir(exist_ok=True)
    std = config.get("initializer_range", 0.25)
    tensors = {f"{name}.weight": rng.normal(len(s) == 1, std, s).astype("f4") for name, s in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_byte_level_tokenizer(folder)
    return folder


def dense_logprobs(folder, token_ids, visible=None):
    """[position, vocab], in float64 and with no cache. `visible` is a mask by query and key."""
    config = json.loads((folder / "config.json").read_text())
    weights = {name[:-7]: w.astype(float) for name, w in load_file(folder / "model.safetensors").items()}
    count, size = len(token_ids), config["head_dim"]
    turns = np.exp(1j * np.arange(count)[:, None] * config["rope_theta"] ** (-np.arange(0, size, 2) / size))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def heads(x, name, rotated=True):
        y = (x @ weights[name].T).reshape(count, -1, size).swapaxes(0, 1)
        y = y.repeat(config["num_attention_heads"] // len(y), axis=0)
        z = (y[..., : size // 2] + 1j * y[..., size // 2 :]) * turns
        return np.concatenate([z.real, z.imag], -1) if rotated else y

    x = weights["model.embed_tokens"][list(token_ids)]
    for at in (f"model.layers.{layer}." for layer in range(config["num_hidden_layers"])):
        h = norm(x, at + "input_layernorm")
        scores = heads(h, at + "self_attn.q_proj") @ heads(h, at + "self_attn.k_proj").swapaxes(1, 2)
        attention = np.tril(np.exp(scores / size**0.5)) * (1 if visible is None else visible)
        mixed = attention / attention.sum(-1, keepdims=True) @ heads(h, at + "self_attn.v_proj", False)
        x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ weights[at + "self_attn.o_proj"].T
        h = norm(x, at + "post_attention_layernorm")
        gate, up = (h @ weights[f"{at}mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[at + "mlp.down_proj"].T
    logits = norm(x, "model.norm") @ weights["lm_head"].T
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
