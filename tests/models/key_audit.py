"""Changes each key that transformers knows for a family, and compares what that does there and here."""

import copy
import dataclasses
import inspect
import json
import re
import sys
import warnings

import jax
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny_vision
from tests.models import tiny, tiny_indexed
from tpullm import CheckpointError
from tpullm.layers.sharding import TENSOR
from tpullm.models.registry import build_model
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import NoTensors

FAMILIES = tiny.FAMILIES | tiny_indexed.FAMILIES | tiny_vision.CONFIGS
LEFT_OUT = "left out"
_ROPE = {
    "rope_theta": 77.0,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 8,
}
_SCALING = _ROPE | {
    "factor": 3.0,
    "attention_factor": 1.7,
    "beta_fast": 1.5,
    "beta_slow": 0.1,
    "mscale": 0.6,
    "mscale_all_dim": 1.4,
    "truncate": False,
    "low_freq_factor": 0.5,
    "high_freq_factor": 3.0,
    "llama_4_scaling_beta": 0.3,
    "mrope_section": [2, 2, 2],
}
# transformers' shared code reads these from any config.
_SHARED = _ROPE | {"is_causal": False, "sliding_window": 5, "attention_chunk_size": 5, "head_dim": 8}
_SHARED |= {
    "rope_scaling": tiny.LINEAR | _ROPE | {"partial_rotary_factor": 1.0},
    "per_layer_config": {"1": {"rms_norm_eps": 0.5}},
}
_NAMED_IN_SOURCE = re.compile(
    r"""(?:kwargs\.(?:get|pop)\(|(?:get|has)attr\((?:self\.)?\w*config, )"(\w+)"|"(\w+)" in kwargs"""
)
_NOT_SETTINGS = re.compile(r"model_type|architectures|dtype|id2label|label2id|.*_token_(id|index)|_.*")
_PICTURE_TOKENS = {"idefics3": 4, "llama4": 9, "gemma3": 9}


def saved_config(family, keys=None):
    """A tiny config as transformers saves it, with every field spelt out."""
    return respelt({"model_type": family, **FAMILIES[family], **(keys or {})})


def respelt(config):
    return json.loads(json.dumps(_parsed(config).to_dict()))


def changes(config):
    """List paths to keys, each with another value or with `LEFT_OUT`."""
    parsed = _parsed(config)
    yield from _changes_in((), config, parsed)
    for name in ("text_config", "vision_config"):
        if config.get(name):
            yield from _changes_in((name,), config[name], getattr(parsed, name))


def changed(config, path, value):
    section = config = copy.deepcopy(config)
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = value
    if value == LEFT_OUT:
        del section[path[-1]]
    return config


def our_structure(config):
    """Return all that decides our model's arithmetic, or None if a key is refused."""
    mesh = jax.sharding.AbstractMesh((1,), (TENSOR,))
    try:
        with warnings.catch_warnings(action="ignore"):
            model = build_model(ModelConfig(config), NoTensors(), mesh, np.dtype(np.float32), None, False)
    except CheckpointError:
        return None
    model.max_length = None
    leaves, structure = jax.tree.flatten(model)
    return structure, [leaf.shape for leaf in leaves]


def their_model(config):
    kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    return tiny.randomized(kind.from_config(_parsed(config), attn_implementation="eager")).eval()


def their_result(config):
    """Return the shapes of transformers' tensors and its logits, or None if it cannot run this config."""
    try:
        with torch.device("meta"):
            kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
            if kind.from_config(_parsed(config)).num_parameters() > 10**6:
                return None
        model = their_model(config)
        with torch.no_grad():
            logits = model(**_inputs(config), use_cache=False, return_dict=True).logits
    except Exception:
        return None
    return {name: tensor.shape for name, tensor in model.named_parameters()}, logits


def _parsed(config):
    return AutoConfig.for_model(**copy.deepcopy(config))


def _inputs(config):
    ids, family = torch.arange(3, 33)[None], config["model_type"]
    if "vision_config" not in config:
        return {"input_ids": ids}
    filler = config.get("image_token_id") or config["image_token_index"]
    ids[:, 2 : 2 + _PICTURE_TOKENS.get(family, 16)] = filler
    noise = torch.randn(64, 54, generator=torch.Generator().manual_seed(0))
    if family not in _PICTURE_TOKENS:
        grid = {"image_grid_thw": torch.tensor([[1, 8, 8]]), "mm_token_type_ids": (ids == filler).int()}
        return {"input_ids": ids, "pixel_values": noise, **grid}
    tile = noise[:18].reshape(1, 3, 18, 18)
    return {"input_ids": ids, "pixel_values": tile[None] if family == "idefics3" else tile}


def _changes_in(path, section, parsed):
    kind = type(parsed)
    modeling = __import__(kind.__module__.replace("configuration", "modeling"), fromlist=["_"])
    source = inspect.getsource(sys.modules[kind.__module__]) + inspect.getsource(modeling)
    named = {"".join(groups) for groups in _NAMED_IN_SOURCE.findall(source)}
    keys = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map) | named | set(section)
    shared = _SHARED if "vision_config" not in section and path != ("vision_config",) else {}
    for key in sorted(keys | set(shared)):
        if _NOT_SETTINGS.fullmatch(key):
            continue
        value = section.get(key, section.get(kind.attribute_map.get(key)))
        others = [shared[key]] if key in shared and value is None else _others(value)
        yield from (((*path, key), other) for other in others)
        if section.get(key) is not None:
            yield (*path, key), LEFT_OUT
    rope = section.get("rope_parameters") or {}
    by_type = {(name,): settings for name, settings in rope.items() if isinstance(settings, dict)}
    for names, settings in (by_type or {(): rope} if rope else {}).items():
        at = (*path, "rope_parameters", *names)
        yield from (((*at, key), value) for key, value in _SCALING.items() if settings.get(key) != value)
        yield from (((*at, key), LEFT_OUT) for key in settings)


def _others(value):
    match value:
        case None:
            return [True, 2, 0.5]
        case bool():
            return [not value]
        case int():
            return [2 * value or 1]
        case float():
            return [0.1 if value < 1e-3 else value / 2]
        case "silu" | "relu2" | "gelu" | "gelu_new" | "gelu_pytorch_tanh":
            return ["relu"]
        case str():
            return ["other"]
        case list():
            return [value[1:] + value[:1] if len(set(map(str, value))) > 1 else [0]]
    return []


def _differs(first, second):
    """Tensors of other shapes are refused as they are loaded, so those do not count."""
    return first is not None and first[1] == second[1] and first[0] != second[0]


def faults(config):
    """List the changes that transformers obeys, and that we neither obey nor refuse."""
    ours, (shapes, logits) = our_structure(config), their_result(config)
    assert ours is not None
    for path, value in changes(config):
        other = changed(config, path, value)
        if (structure := our_structure(other)) is None:
            continue
        if structure == ours:
            theirs = their_result(other)
            # Tensors of other shapes are refused as they are loaded.
            if theirs and theirs[0] == shapes and not torch.allclose(theirs[1], logits, atol=1e-5):
                yield f"{'.'.join(path)} = {value} is ignored"
            continue
        try:
            spelt_out = respelt(other)
        except Exception:
            continue
        if _differs(our_structure(spelt_out), structure):
            yield f"{'.'.join(path)} = {value} is not read as transformers reads it"


def with_every_change(config):
    """Make as many changes at once as can be, of those that alter our arithmetic and no tensor's shape."""
    ours, (shapes, _) = our_structure(config), their_result(config)
    for path, value in list(changes(config)):
        if value == LEFT_OUT:
            continue
        other = changed(config, path, value)
        if _differs(structure := our_structure(other), ours):
            theirs = their_result(other)
            if theirs and theirs[0] == shapes:
                config, ours = other, structure
    return config
