"""Random adapters, and checkpoints that have them merged in."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file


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
