"""What to tell someone who passes an argument that only vLLM or transformers has."""

_IN_PROCESS = "the engine is one synchronous object in your process, with no workers or server"
_POOL = "the KV pool is sized from free memory; set num_blocks to choose its size"
_GRAMMARS = "use SamplingParams(structured_outputs=StructuredOutputsParams(...))"

ENGINE = {
    "gpu_memory_utilization": _POOL,
    "kv_cache_memory_bytes": _POOL,
    "num_gpu_blocks_override": "use num_blocks",
    "swap_space": "a preempted request is recomputed, never swapped",
    "cpu_offload_gb": "weights stay on the device; use quantization or tensor_parallel_size to fit them",
    "enforce_eager": "steps are always compiled, on first use or by warmup()",
    "compilation_config": "steps are always compiled, on first use or by warmup()",
    "enable_chunked_prefill": "prefill is always chunked, by max_num_batched_tokens",
    "trust_remote_code": "tpullm never runs code from a checkpoint",
    "distributed_executor_backend": _IN_PROCESS,
    "async_scheduling": _IN_PROCESS,
    "served_model_name": _IN_PROCESS,
    "disable_log_stats": "nothing is logged; call engine.stats() for the figures",
    "pipeline_parallel_size": "a model is split by tensor_parallel_size alone",
    "data_parallel_size": "build one engine for each replica",
    "device": "JAX chooses the devices; set JAX_PLATFORMS to override it",
    "download_dir": "set HF_HOME, or pass a folder as the model",
    "hf_token": "set HF_TOKEN, or run `hf auth login`",
    "tokenizer_mode": "tokenizer.json is used if there is one, else tokenizer.model",
    "enable_lora": "set max_loras to 1 or more",
    "enable_prompt_embeds": "prompt_embeds always works",
    "limit_mm_per_prompt": "a prompt may have as many images as fit max_model_len",
    "torch_dtype": "use dtype",
    "speculative_model": 'use speculative_config={"method": "draft_model", "model": ...}',
    "num_speculative_tokens": "put it in speculative_config",
    "guided_decoding_backend": "grammars always run on llguidance",
    "structured_outputs_config": "grammars always run on llguidance",
}

SAMPLING = {
    "best_of": "use n with logprobs=0, and keep the highest cumulative_logprob",
    "use_beam_search": "use engine.beam_search",
    "num_beams": "use engine.beam_search",
    "length_penalty": "it belongs to engine.beam_search",
    "guided_decoding": _GRAMMARS,
    "response_format": _GRAMMARS,
    "output_kind": "outputs are always cumulative; engine.stream yields the pieces",
    "truncate_prompt_tokens": "prompts are never cut; cut engine.tokenizer.encode(prompt) yourself",
    "spaces_between_special_tokens": "no spaces are ever added between tokens",
    "extra_args": "pass metadata to add_request, or close over it in a logits processor",
    "max_new_tokens": "use max_tokens",
    "max_completion_tokens": "use max_tokens",
    "min_new_tokens": "use min_tokens",
    "do_sample": "temperature=0 is greedy, and anything above it samples",
    "num_return_sequences": "use n",
}

CALLS = {
    "lora_request": "call engine.add_lora(name, path) once, and pass lora=name",
    "mm_processor_kwargs": "pass it to Engine(...)",
    "params": "use sampling_params",
    "prompt_token_ids": "pass the list of ids as the prompt",
    "guided_options_request": _GRAMMARS,
    "chat_template_content_format": "content may be a string or a list of parts",
    **dict.fromkeys(
        ["temperature", "max_tokens", "top_p", "top_k", "stop", "n", "seed"], "put it in SamplingParams"
    ),
}
