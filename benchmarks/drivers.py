"""Runs the workloads on one engine, in that engine's own environment. `race.py` starts it.

Each line of its input has a workload's name and then "whole", "short" or a prompt's token ids. It answers
with the seconds.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from workloads import MAX_MODEL_LEN, MAX_SEQS, TOP_P, WORKLOADS, Workload

ANSWER = "seconds:"
GGUF_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
Run = Callable[[Workload, list[list[int]]], int]
"""Returns how many tokens it generated."""


def _through_generate(engine, params_class) -> Run:
    def run(workload, prompts):
        shared = {"n": workload.samples, "temperature": workload.temperature, "ignore_eos": True}
        top_p = TOP_P if workload.temperature else 1.0
        params = [
            params_class(max_tokens=length, top_p=top_p, **shared) for length in workload.output_lengths
        ]
        outputs = engine.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return sum(len(completion.token_ids) for output in outputs for completion in output.outputs)

    return run


def _sampling(workload: Workload) -> dict:
    """In transformers' names, which others have taken up."""
    return (
        {"do_sample": True, "temperature": workload.temperature, "top_p": TOP_P}
        if workload.temperature
        else {}
    )


def _padded(prompts: list[list[int]]):
    import torch

    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, padding_side="left")


def tpullm(folder: str, options: dict) -> Run:
    from tpullm import Engine, SamplingParams

    engine = Engine(folder, dtype="bfloat16", max_model_len=MAX_MODEL_LEN, max_num_seqs=MAX_SEQS, **options)
    engine.warmup()  # a short run to warm up does not meet every size
    return _through_generate(engine, SamplingParams)


def vllm(folder: str, options: dict) -> Run:
    quiet = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    on_cpu = {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(os.cpu_count()),
    }
    for name, value in {
        **quiet,
        **on_cpu,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }.items():
        os.environ.setdefault(name, value)
    from vllm import LLM, SamplingParams

    engine = LLM(
        folder, max_model_len=MAX_MODEL_LEN, max_num_seqs=MAX_SEQS, **{"dtype": "bfloat16"} | options
    )
    return _through_generate(engine, SamplingParams)


def transformers(folder: str, options: dict) -> Run:
    """It pads, so every row runs as long as the longest. Only the tokens that were asked for count."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = getattr(torch, options.get("dtype", "bfloat16"))
    if options.get("load_format") == "dummy":
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def run(workload, prompts):
        ids, steps = _padded(prompts).to(device), max(workload.output_lengths)
        settings = {
            "min_new_tokens": steps,
            "max_new_tokens": steps,
            "num_return_sequences": workload.samples,
        }
        if workload.temperature:
            settings |= _sampling(workload) | {"top_k": 0}
        model.generate(ids, attention_mask=ids > 0, pad_token_id=0, **settings).cpu()
        return workload.num_generated

    return run


def openvino_genai(folder: str, options: dict) -> Run:
    """Its continuous batching. By default it rounds KV and activations to 8 bits, which is turned off."""
    import openvino
    import openvino_genai as genai

    has_bfloat16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    precision = {
        "INFERENCE_PRECISION_HINT": "bf16" if has_bfloat16 else "f32",
        "KV_CACHE_PRECISION": "bf16" if has_bfloat16 else "f16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    limits = genai.SchedulerConfig()
    limits.max_num_seqs, limits.max_num_batched_tokens, limits.cache_size = MAX_SEQS, 512, 2
    with tempfile.TemporaryDirectory() as exported:
        exporter = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", folder]
        settings = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
        subprocess.run([*exporter, *settings, exported], check=True, stdout=sys.stderr)
        pipeline = genai.ContinuousBatchingPipeline(exported, limits, "CPU", precision)

    def run(workload, prompts):
        shared = {"ignore_eos": True, "num_return_sequences": workload.samples, **_sampling(workload)}
        configs = [genai.GenerationConfig(max_new_tokens=n, **shared) for n in workload.output_lengths]
        results = pipeline.generate([openvino.Tensor(np.array([ids])) for ids in prompts], configs)
        return sum(len(ids) for result in results for ids in result.m_generation_ids)

    return run


def pace(folder: str, options: dict) -> Run:
    """AMD PACE. Like transformers, it pads, and only the tokens that were asked for count."""
    import torch
    from pace import llm
    from pace.llm.attention import AttentionBackendType
    from transformers import BatchEncoding

    kinds, backends = llm.LLMOperatorType, llm.LLMBackendType
    products = (kinds.QKVProjection, kinds.OutProjection, kinds.MLP, kinds.LMHead)
    dtype = getattr(torch, options.get("dtype", "bfloat16"))
    # Its own kernels are for bfloat16, and crash a CPU that lacks those instructions.
    for_products, for_others = ("TPP", "JIT") if dtype == torch.bfloat16 else ("NATIVE", "NATIVE")
    operators = dict.fromkeys(products, backends[for_products])
    operators |= {kinds.Norm: backends[for_others], kinds.Attention: AttentionBackendType[for_others]}
    settings = {"kv_cache_type": llm.KVCacheType.BMC, "opconfig": llm.OperatorConfig(**operators)}
    model = llm.LLMModel(folder, dtype=dtype, disable_tqdm=True, **settings)

    def run(workload, prompts):
        ids, steps = _padded(prompts).repeat_interleave(workload.samples, 0), max(workload.output_lengths)
        sampling = {"temperature": 0, "min_new_tokens": steps, "max_new_tokens": steps} | _sampling(workload)
        batch = BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long()})
        made = model.generate(batch, llm.SamplingConfig(**sampling)).output_token_ids.shape[1] - ids.shape[1]
        return workload.samples * sum(min(made, length) for length in workload.output_lengths)

    return run


def open_in_llama_cpp(folder: str, quantization: str | None):
    """`quantization` is tpullm's name for the format. llama.cpp does the rounding itself."""
    import llama_cpp as api
    from gguf_export import write_gguf

    with tempfile.TemporaryDirectory() as scratch:
        path = write_gguf(Path(folder), Path(scratch) / "model.gguf")
        if quantization:
            settings, source, path = api.llama_model_quantize_default_params(), path, path.with_stem("small")
            settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{GGUF_FORMATS[quantization]}")
            if status := api.llama_model_quantize(bytes(source), bytes(path), settings):
                raise RuntimeError(f"llama_model_quantize returned {status}")
        return api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())


class LlamaCppModel:
    def __init__(self, folder: str, quantization: str | None) -> None:
        import llama_cpp

        self.api, self._model = llama_cpp, open_in_llama_cpp(folder, quantization)
        self._batch, self._contexts = llama_cpp.llama_batch_init(8192, 0, 1), {}
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def begin(self, workload: Workload) -> None:
        """Take the tightest context that fits, since a roomier one is slower."""
        api, seqs = self.api, len(workload.prompt_lengths) * workload.samples
        length = (max(workload.prompt_lengths) + max(workload.output_lengths) + 255) // 256 * 256
        if (seqs, length) not in self._contexts:
            settings = api.llama_context_default_params()
            settings.n_ctx, settings.n_seq_max, settings.n_batch = seqs * length, seqs, 8192
            settings.n_threads = settings.n_threads_batch = os.cpu_count()
            self._contexts[seqs, length] = api.llama_init_from_model(self._model, settings)
        self._context = self._contexts[seqs, length]
        self.memory = api.llama_get_memory(self._context)
        api.llama_memory_clear(self.memory, False)

    def feed(self, pieces: list[tuple[int, int, list[int]]], num_logits: int = 1) -> None:
        """Each piece is a sequence, the position that it has reached, and its next tokens."""
        batch, count = self._batch, 0
        for sequence, start, ids in pieces:
            for offset, token in enumerate(ids):
                batch.token[count], batch.pos[count] = token, start + offset
                batch.logits[count] = offset >= len(ids) - num_logits
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                count += 1
        batch.n_tokens = count
        if status := self.api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.api.llama_synchronize(self._context)

    def greedy(self, text: list[int], num_known: int, count: int = 1) -> list[int]:
        """Return the best tokens after the last `count` of one text. At most `num_known` are in the cache."""
        start = min(num_known, self.api.llama_memory_seq_pos_max(self.memory, 0) + 1)
        self.api.llama_memory_seq_rm(self.memory, 0, start, -1)
        self.feed([(0, start, text[start:])], count)
        logits = np.ctypeslib.as_array(self.api.llama_get_logits(self._context), (count, self._vocab_size))
        return logits.argmax(axis=1).tolist()


def llama_cpp(folder: str, options: dict) -> Run:
    """Forward passes alone, with no sampling and no text, which is in its favour."""
    model = LlamaCppModel(folder, options.get("quantization"))
    if speculation := options.get("speculative_config"):
        draft = LlamaCppModel(speculation["model"], speculation["quantization"])
        return partial(_with_drafts, model, draft, speculation["num_speculative_tokens"])

    def run(workload, prompts):
        n = workload.samples
        model.begin(workload)
        model.feed([(i * n, 0, ids) for i, ids in enumerate(prompts)])
        sequences = [divmod(sequence, n) for sequence in range(len(prompts) * n)]
        for i, sample in sequences:
            if sample:
                model.api.llama_memory_seq_cp(model.memory, i * n, i * n + sample, -1, -1)
        for made in range(1, max(workload.output_lengths)):
            live = [(i, sample) for i, sample in sequences if made < workload.output_lengths[i]]
            model.feed([(i * n + sample, len(prompts[i]) + made - 1, [100 + sample]) for i, sample in live])
        return workload.num_generated

    return run


def _with_drafts(
    model: LlamaCppModel, draft: LlamaCppModel, num_drafts: int, workload: Workload, prompts: list[list[int]]
) -> int:
    """Greedy speculation on one prompt. llama.cpp's own loop is in its programs, and not in its library."""
    (prompt,), (wanted,) = prompts, workload.output_lengths
    model.begin(workload)
    draft.begin(workload)
    text = prompt + model.greedy(prompt, 0)
    while (left := len(prompt) + wanted - len(text)) > 0:
        guesses = []
        for _ in range(min(num_drafts, left - 1)):
            guesses += draft.greedy(text + guesses, len(text) + len(guesses) - 1)
        chosen = model.greedy(text + guesses, len(text) - 1, len(guesses) + 1)
        agreed = next((i for i, guess in enumerate(guesses) if guess != chosen[i]), len(guesses))
        text += chosen[: agreed + 1]
    return len(text) - len(prompt)


DRIVERS = {
    driver.__name__: driver for driver in (tpullm, vllm, llama_cpp, openvino_genai, pace, transformers)
}

if __name__ == "__main__":
    engine_name, model_folder, engine_options = sys.argv[1:]
    run_workload, prompt_rng = (
        DRIVERS[engine_name](model_folder, json.loads(engine_options)),
        np.random.default_rng(1),
    )
    for line in sys.stdin:
        workload_name, *extent = line.split()
        chosen = WORKLOADS[workload_name]
        if extent == ["short"]:
            chosen = replace(chosen, prompt_lengths=chosen.prompt_lengths[:1], output_lengths=[4])
        new_prompts = [list(map(int, extent))] if extent[0].isdecimal() else chosen.prompts(prompt_rng)
        began = time.perf_counter()
        if (generated := run_workload(chosen, new_prompts)) != chosen.num_generated:
            raise RuntimeError(f"{engine_name} generated {generated} tokens, not {chosen.num_generated}")
        print(f"\n{ANSWER}{time.perf_counter() - began}", flush=True)
