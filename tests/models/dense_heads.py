"""Random EAGLE-3 and DFlash heads in both published layouts, and their drafts in dense NumPy."""

import numpy as np

from tests.helpers import greedy
from tests.models import folders
from tests.tiny_models import CONFIG

HIDDEN, MASK = CONFIG["hidden_size"], 300
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 5}
QWEN3_VL_LAYER = {"model_type": "qwen3", "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_LAYER = CONFIG | {"num_attention_heads": 4, "head_dim": 8, "intermediate_size": 24}


def write_eagle3(folder, speculators=False, layer=None, **keys):
    layer = _LAYER | {"num_hidden_layers": 1} | (layer or {})
    at = "layers.0" if speculators else "midlayer"
    shapes = _layer_shapes(at, 2 * HIDDEN, has_head_norms=layer["model_type"] == "qwen3")
    shapes |= {f"{at}.hidden_norm": (HIDDEN,), "lm_head": (100, HIDDEN)}
    if speculators:
        shapes["embed_tokens"] = (CONFIG["vocab_size"], HIDDEN)
    if keys.get("norm_before_fc"):
        shapes["input_norm"] = (2 * HIDDEN,)
    if keys.get("fc_norm"):
        shapes |= {"fc_norm.0": (HIDDEN,), "fc_norm.1": (HIDDEN,)}
    taps = "eagle_aux_hidden_state_layer_ids"
    config = layer | {"eagle_config": {taps: [1, 0]}}
    if speculators:
        config = {"transformer_layer_config": layer, taps: [2, 1], "norm_before_residual": True}
    return _write(folder, config | {"draft_vocab_size": 100} | keys, shapes)


def write_dflash(folder, speculators=False, **keys):
    layer = _LAYER | SLIDING | {"model_type": "qwen3", "layer_types": ["sliding_attention", "full_attention"]}
    shapes = {"hidden_norm": (HIDDEN,)}
    for index in range(2):
        shapes |= _layer_shapes(f"layers.{index}", HIDDEN, has_head_norms=True)
    config = layer | {"dflash_config": {"target_layer_ids": [1, 0], "mask_token_id": MASK}}
    if speculators:
        shapes["lm_head"] = (100, HIDDEN)
        config = {"transformer_layer_config": layer, "aux_hidden_state_layer_ids": [2, 1]}
        config |= {"mask_token_id": MASK, "draft_vocab_size": 100}
    return _write(folder, config | {"block_size": 4} | keys, shapes)


def _layer_shapes(at, in_size, has_head_norms):
    shapes = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (32, in_size),
        "self_attn.k_proj": (16, in_size),
        "self_attn.v_proj": (16, in_size),
        "self_attn.o_proj": (HIDDEN, 32),
        "mlp.gate_proj": (24, HIDDEN),
        "mlp.up_proj": (24, HIDDEN),
        "mlp.down_proj": (HIDDEN, 24),
    }
    if has_head_norms:
        shapes |= {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,)}
    return {f"{at}.{name}": shape for name, shape in shapes.items()}


def _write(folder, config, shapes):
    rng, shapes = np.random.default_rng(1), shapes | {"fc": (HIDDEN, 2 * HIDDEN), "norm": (HIDDEN,)}
    tensors = {f"{name}.weight": rng.normal(len(s) == 1, 0.25, s).astype("f4") for name, s in shapes.items()}
    if "lm_head" in shapes:
        tensors["d2t"] = 2 + 2 * np.arange(100)
    return folders.write(folder, config, tensors)


class DenseHead:
    """Recomputes a whole text for each draft. `plain` is an engine of the model, for its hidden states."""

    def __init__(self, target, head, plain, dropped=lambda ids: []):
        self.dropped = dropped
        config, stored = folders.read(head)
        self.config, self.plain = config | config.get("transformer_layer_config", {}), plain
        borrowed = folders.read(target)[1]
        self.weights = {"embed_tokens": borrowed["model.embed_tokens.weight"]}
        self.weights["lm_head"] = borrowed.get("lm_head.weight")
        for name, tensor in stored.items():
            self.weights[name.removesuffix(".weight").replace("midlayer", "layers.0")] = tensor

    def eagle3(self, ids, count):
        tapped, dropped = self._tapped(ids), self.dropped(ids)
        if self.config.get("norm_before_fc"):
            tapped = self._norm(tapped, "input_norm")
        if self.config.get("fc_norm"):
            tapped = np.hstack([self._norm(x, f"fc_norm.{i}") for i, x in enumerate(np.hsplit(tapped, 2))])
        features = tapped @ self.weights["fc"].T
        for _ in range(count):
            normed = self._norm(features, "layers.0.hidden_norm")
            embedded = self._norm(self.weights["embed_tokens"][ids[1:]], "layers.0.input_layernorm")
            x = normed if self.config.get("norm_before_residual") else features
            last = self._fed(x + self._attended(np.hstack([embedded, normed]), 0, True, dropped), 0)[-1]
            handed_on = self._norm(last, "norm") if self.config.get("norm_output") else last
            features, ids = np.vstack([features, handed_on]), [*ids, self._best(last)]
        return ids[-count:]

    def dflash(self, gain, causal, ids, count):
        context = self._norm(self._tapped(ids) @ self.weights["fc"].T, "hidden_norm")
        x = gain * self.weights["embed_tokens"][[ids[-1], *[MASK] * count]]
        for index, is_causal in enumerate(causal):
            inputs = np.vstack([context, self._norm(x, f"layers.{index}.input_layernorm")])
            attended = self._attended(inputs, index, is_causal, self.dropped(ids))
            x = self._fed(x + attended[len(context) :], index)
        return [self._best(row) for row in x[1:]]

    def _tapped(self, ids):
        states = self.plain.generate(ids[:-1], greedy(0, hidden_states="all"))[0].hidden_states
        return np.hstack([states[1], states[0]]).astype(float)

    def _norm(self, x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * self.weights[name]

    def _attended(self, inputs, index, is_causal, dropped):
        at, count = f"layers.{index}.self_attn", len(inputs)
        q, k, v = ((inputs @ self.weights[f"{at}.{n}_proj"].T).reshape(count, -1, 8) for n in "qkv")
        if f"{at}.q_norm" in self.weights:
            q, k = self._norm(q, f"{at}.q_norm"), self._norm(k, f"{at}.k_norm")
        turns = np.exp(1j * np.arange(count)[:, None, None] * 100.0 ** (-np.arange(4) / 4))
        q, k = ((x[..., :4] + 1j * x[..., 4:]) * turns for x in (q, k))
        scores = np.einsum("qhd,khd->hqk", q, k.repeat(2, 1).conj()).real / 8**0.5
        shares = np.exp(scores - scores.max())
        if is_causal:
            shares = np.tril(shares)
        if self.config.get("layer_types", [None])[index] == "sliding_attention":
            shares = np.triu(shares, 1 - self.config["sliding_window"])
        shares[:, max(dropped, default=0) + 1 :, dropped] = 0
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v.repeat(2, 1))
        return mixed.reshape(count, -1) @ self.weights[f"{at}.o_proj"].T

    def _fed(self, x, index):
        normed, at = self._norm(x, f"layers.{index}.post_attention_layernorm"), f"layers.{index}.mlp"
        gate, up = (normed @ self.weights[f"{at}.{n}_proj"].T for n in ("gate", "up"))
        return x + (gate / (1 + np.exp(-gate)) * up) @ self.weights[f"{at}.down_proj"].T

    def _best(self, x):
        best = (self._norm(x, "norm") @ self.weights["lm_head"].T).argmax()
        return int(best + self.weights["d2t"][best]) if "d2t" in self.weights else int(best)
