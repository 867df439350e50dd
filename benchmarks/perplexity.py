"""What each kind of quantization costs a real model in perplexity: python benchmarks/perplexity.py"""

import argparse
import json
import math
import platform
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
from drivers import GGUF_FORMATS

from tpullm import Engine, SamplingParams
from tpullm.text.tokenizers.tokenizer import load_tokenizer
from tpullm.weights.hub import locate
from tpullm.weights.safetensors import SafetensorsFolder

TOPICS = ("objects", "execmodel", "exceptions", "naming", "import", "class", "function", "try")
LENGTH = 512
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_DYNAMIC = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": FP8 | {"strategy": "channel"},
            "input_activations": FP8 | {"strategy": "token", "dynamic": True},
        }
    },
}
CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}


def store_as_fp8(source: Path, folder: Path) -> None:
    weights, tensors = SafetensorsFolder(source), {}
    for name in sorted(weights.names):
        tensors[name] = tensor = weights.read(name)
        if name.endswith("_proj.weight"):
            exact = tensor.astype(np.float32)
            tensors[f"{name}_scale"] = scale = np.abs(exact).max(axis=1, keepdims=True) / 448
            tensors[name] = (exact / scale).astype(ml_dtypes.float8_e4m3fn)
    header, at = {}, 0
    for name, tensor in tensors.items():
        extent = [at, at := at + tensor.nbytes]
        header[name] = {"dtype": CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": extent}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.tobytes() for tensor in tensors.values())
    config = json.loads((source / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_DYNAMIC}))


def perplexity(folder: Path, passages: list[list[int]], **options: object) -> float:
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    with Engine(
        folder, dtype="bfloat16", skip_tokenizer_init=True, max_model_len=LENGTH + 1, **options
    ) as engine:
        outputs = engine.generate([{"prompt_token_ids": ids} for ids in passages], params, use_tqdm=False)
    logprobs = [
        entry[token].logprob
        for ids, output in zip(passages, outputs, strict=True)
        for token, entry in zip(ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-np.mean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--llama-cpp", metavar="PYTHON", help="of an environment with llama.cpp, to score beside"
    )
    parser.add_argument("--integers", action="store_true", help="leave out the fp8 settings")
    arguments = parser.parse_args()
    source = locate(arguments.model)
    tokenizer = load_tokenizer(source)
    passages = [list(tokenizer.encode(" ".join(topics[topic].split())))[:LENGTH] for topic in TOPICS]
    print(f"{sum(map(len, passages))} tokens of the Python {platform.python_version()} language reference")
    with tempfile.TemporaryDirectory() as stored:
        if not arguments.integers:
            store_as_fp8(source, Path(stored))
        baseline = None
        for label, folder, options in (
            ("bf16", source, {}),
            ('quantization="int8"', source, {"quantization": "int8"}),
            ('quantization="int4"', source, {"quantization": "int4"}),
            ('quantization="fp8"', source, {"quantization": "fp8"}),
            ("compressed-tensors FP8", Path(stored), {}),
            ('kv_cache_dtype="fp8"', source, {"kv_cache_dtype": "fp8"}),
        ):
            if arguments.integers and "fp8" in label.lower():
                continue
            value = perplexity(folder, passages, **options)
            baseline = baseline or value
            print(f"{label:24} {value:7.3f} {value / baseline - 1:+7.2%}", flush=True)
    for quantization, name in GGUF_FORMATS.items() if arguments.llama_cpp else ():
        command = [
            arguments.llama_cpp,
            Path(__file__).with_name("llama_cpp_perplexity.py"),
            source,
            quantization,
        ]
        done = subprocess.run(command, input=json.dumps(passages), text=True, capture_output=True, check=True)
        value = float(done.stdout)
        print(f"{'llama.cpp ' + name:24} {value:7.3f} {value / baseline - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
