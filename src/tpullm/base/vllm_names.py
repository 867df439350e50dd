"""What to tell someone who passes an argument that only vLLM or transformers has."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

_IN_PROCESS = "the engine is one synchronous object in your process, with no workers"
_GRAMMARS = "use SamplingParams(structured_outputs=StructuredOutputsParams(...))"

ENGINE = {
    "kv_cache_memory_bytes": "use gpu_memory_utilization or num_blocks",
    "num_gpu_blocks_override": "use num_blocks",
    "swap_space": "use kv_offload_bytes, a tier in the host's memory from which a preempted request resumes",
    "cpu_offload_gb": "weights stay on the device; use quantization or tensor_parallel_size to fit them",
    "enforce_eager": "steps are always compiled, on first use or by warmup()",
    "compilation_config": "steps are always compiled, on first use or by warmup()",
    "enable_chunked_prefill": "prefill is always chunked, by max_num_batched_tokens",
    "trust_remote_code": "tpullm never runs code from a checkpoint",
    "distributed_executor_backend": _IN_PROCESS,
    "async_scheduling": _IN_PROCESS,
    "served_model_name": "it is a flag of `tpullm serve`",
    "disable_log_stats": "nothing is logged; call engine.stats() for the figures",
    "pipeline_parallel_size": "a model is split by tensor_parallel_size alone",
    **dict.fromkeys(
        ["runner", "task", "convert"], "embed and classify work on any engine whose model allows"
    ),
    "pooler_config": "pass pooling and normalize to engine.embed",
    "generation_config": "sampling_params=None means the checkpoint's, and SamplingParams() does not",
    "enable_sleep_mode": "released_pool() always works",
    "device": "use devices, a list of jax.Device",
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
    "enable_auto_tool_choice": 'tool_choice="auto" always works',
    "reasoning_parser": "reasoning is always read, in the format that tool_call_parser chooses",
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

CHAT_TEMPLATE = {
    "return_assistant_tokens_mask": (
        "tpullm.training.Example.from_messages(engine, messages) finds the assistant's tokens; "
        "see docs/training.md"
    ),
    "padding": "it renders one conversation; pad the ids yourself",
    "truncation": "prompts are never cut; cut the ids yourself",
    "tokenizer_kwargs": "render with tokenize=False, and then call encode",
}

TOKENIZER = {
    "text_pair": "join the two texts yourself",
    "text_target": "call the tokenizer once for each",
    "is_split_into_words": "pass the whole text",
    "return_offsets_mapping": "token_bytes(id) gives each token's bytes, whose lengths add up to offsets",
    "return_special_tokens_mask": "look the ids up in special_token_ids",
    "return_length": "sum the attention_mask",
    **dict.fromkeys(["return_overflowing_tokens", "stride"], "cut the ids into windows yourself"),
}

CALLS = {
    "tool_choice": "pass it to engine.chat or engine.conversation",
    "lora_request": "call engine.add_lora(name, path) once, and pass lora=name",
    "mm_processor_kwargs": "pass it to Engine(...)",
    "params": "use sampling_params",
    "pooling_params": "pass pooling and normalize to engine.embed",
    "prompt_token_ids": "pass the list of ids as the prompt",
    "guided_options_request": _GRAMMARS,
    "chat_template_content_format": "content may be a string or a list of parts",
    **dict.fromkeys(
        ["temperature", "max_tokens", "top_p", "top_k", "stop", "n", "seed"], "put it in SamplingParams"
    ),
}

ATTRIBUTES = {
    "llm_engine": "it is its own, with add_request and step",
    "encode": "use embed or classify, or capture a site",
    "reward": "use classify, and read outputs.logits",
    "score": "use classify for a reranker, or embed both texts",
    **dict.fromkeys(["model_config", "vllm_config"], "use config, and config.hf_config for config.json"),
    "get_metrics": "use stats()",
    **dict.fromkeys(["sleep", "wake_up"], "use `with engine.released_pool():`"),
    **dict.fromkeys(["collective_rpc", "apply_model"], "use params, update_weights and model"),
    **dict.fromkeys(["start_profile", "stop_profile"], "use `with jax.profiler.trace(folder):`"),
}

IMPORTS = {
    **dict.fromkeys(
        ["LLMEngine", "AsyncLLMEngine", "AsyncLLM"], "use Engine, which has add_request and step"
    ),
    **dict.fromkeys(["EngineArgs", "AsyncEngineArgs"], "pass the arguments to Engine(...)"),
    **dict.fromkeys(["TextPrompt", "TokensPrompt"], "use a dict with the same keys"),
    "GuidedDecodingParams": _GRAMMARS,
    "LoRARequest": CALLS["lora_request"],
    "PoolingParams": CALLS["pooling_params"],
    "BeamSearchParams": "pass its fields to engine.beam_search",
}


def with_id_first(add_request: Method) -> Method:
    """vLLM's `add_request(id, prompt, params)` works too."""

    @functools.wraps(add_request)
    def either(self: object, /, *arguments: object, **keywords: object) -> object:
        if len(arguments) == 3 or (len(arguments) == 2 and "sampling_params" in keywords):
            return add_request(self, *arguments[1:], request_id=arguments[0], **keywords)
        return add_request(self, *arguments, **keywords)

    return cast(Method, either)
