"""Random adapters, and checkpoints that have them merged in."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.helpers import greedy


def random_lora(folder, rank, seed, targets=("_proj",)):
    rng = np.random.default_rng(seed)
    return {
        name.removesuffix(".weight"): {
            "A": rng.normal(0, 0.2, (rank, weight.shape[1])).astype("f4"),
            "B": rng.normal(0, 0.2, (len(weight), rank)).astype("f4"),
        }
        for name, weight in sorted(load_file(folder / "model.safetensors").items())
        if name.removesuffix(".weight").endswith(targets)
    }


def on_every_target(engine):
    """Its ranks are 1, 2 and 3 in turn."""
    rng, lora = np.random.default_rng(0), {}
    names = engine.model._targets.names
    for index, (label, pair) in enumerate(engine.model.init_lora(rank=3, targets=names).items()):
        a, b = (rng.normal(0, 0.15, pair[key].shape).astype("f4") for key in "AB")
        lora[label] = {"A": a[..., : 1 + index % 3, :], "B": b[..., : 1 + index % 3]}
    return lora


def on_every_target_of_peft(engine):
    return {label: pair for label, pair in on_every_target(engine).items() if "mixer.out_proj" not in label}


def held(engine, name):
    """Its `key` is a digest of every bit of its factors."""
    return engine.validator.adapter(name)


def prompt_logprobs(engine, ids, lora=None):
    (output,) = engine.generate([ids], greedy(1, prompt_logprobs=0), lora=lora)
    return np.array([entry[i].logprob for entry, i in zip(output.prompt_logprobs[1:], ids[1:], strict=True)])


def merged(folder, lora, copy):
    """In float64, so that differences between two copies can be taken."""
    shutil.copytree(folder, copy)
    tensors = {name: w.astype(float) for name, w in load_file(folder / "model.safetensors").items()}
    for name, pair in lora.items():
        tensors[f"{name}.weight"] += pair["B"].astype(float) @ pair["A"]
    save_file(tensors, copy / "model.safetensors")
    return copy


def write_peft(folder, lora, extra_tensors=None, **config):
    folder.mkdir(exist_ok=True)
    tensors = {
        f"base_model.model.{n}.lora_{k}.weight": x for n, pair in lora.items() for k, x in pair.items()
    }
    save_file(tensors | (extra_tensors or {}), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2} | config)
    )
    return folder
