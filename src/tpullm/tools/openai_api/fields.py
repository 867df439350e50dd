"""The fields of OpenAI's requests: those that are followed, those that change no answer, and the rest."""

from collections.abc import Mapping
from typing import Any

from tpullm.base import vllm_names
from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES = "/v1/responses"

AS_IN_SAMPLING_PARAMS = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "min_tokens", "stop"),
    *("stop_token_ids", "ignore_eos", "include_stop_str_in_output", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "allowed_token_ids", "bad_words", "skip_special_tokens"),
)
_SAMPLING = (
    *AS_IN_SAMPLING_PARAMS,
    *("max_completion_tokens", "logit_bias", "logprobs", "response_format", "structured_outputs"),
    *("return_token_ids", "cache_salt"),
)
KEYS = {
    CHAT: (
        *("messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "reasoning_effort"),
        *("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
        *_SAMPLING,
    ),
    COMPLETIONS: ("prompt", "echo", "best_of", *_SAMPLING),
    EMBEDDINGS: ("input", "encoding_format", "dimensions", "prompt_name"),
    RESPONSES: (
        *("input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"),
        *("reasoning", "text", "include", "top_logprobs", "chat_template_kwargs", "logit_bias"),
        *("structured_outputs", "return_token_ids", "cache_salt"),
        *(name for name in AS_IN_SAMPLING_PARAMS if name not in ("n", "max_tokens")),
    ),
}
"""The fields that decide an answer, by URL. The first is required."""

# These say who asks, what is logged, and how or how fast the answer is sent.
_CHANGE_NO_ANSWER = (
    *("model", "user", "safety_identifier", "store", "metadata", "service_tier", "stream", "stream_options"),
    *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# Where a URL lacks one of these, it is still taken with the value that asks for nothing.
_DEFAULTS = {
    **{"modalities": ["text"], "verbosity": "medium", "suffix": "", "best_of": 1, "echo": False, "n": 1},
    **{"background": False, "truncation": "disabled"},
}
_RESPONSES_ONLY = {
    **dict.fromkeys(
        ["previous_response_id", "conversation", "prompt", "background", "context_management"],
        "tpullm stores nothing; send the whole conversation as input",
    ),
    "truncation": "tpullm drops nothing from a conversation; shorten it yourself",
    "max_tool_calls": "it limits tools that run at OpenAI, and tpullm runs none",
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], "use max_output_tokens"),
    "messages": "use input",
    "response_format": 'use text={"format": ...}',
    "reasoning_effort": 'use reasoning={"effort": ...}',
    "logprobs": 'use include=["message.output_text.logprobs"]',
    "n": "a response has one sample; use chat completions",
}

OPENAI_ONLY = {
    **dict.fromkeys(["audio", "modalities"], "tpullm writes only text"),
    "verbosity": "ask for the length that you want in a message",
    "suffix": "write both sides into the prompt, with the model's own tokens for filling in the middle",
    "moderation": "tpullm runs no moderation model",
    "web_search_options": "tpullm does not search the web; offer a tool that does",
    "functions": 'OpenAI has replaced it; use tools, each as {"type": "function", "function": ...}',
    "function_call": "OpenAI has replaced it; use tool_choice",
}
"""OpenAI's fields that tpullm cannot follow, each with its remedy."""

_SPELLINGS = {
    "max_tokens": "max_new_tokens max_output_tokens max_length max_gen_len max_gen_toks max_tokens_to_sample "
    "n_predict num_predict",
    "n": "num_return_sequences num_generations candidate_count",
    "temperature": "temp",
    "seed": "random_seed sampling_seed",
    "stop": "stop_sequence stop_sequences stop_strings stop_words",
    "stop_token_ids": "eos_token_id",
    "repetition_penalty": "repeat_penalty",
    "bad_words": "bad_words_ids",
    "logit_bias": "sequence_bias suppress_tokens",
    "logprobs": "n_probs return_logprob top_logprobs_num response_logprobs",
    "echo": "return_full_text",
    "echo and logprobs": "prompt_logprobs",
    "reasoning_effort": "enable_thinking thinking_config",
    "response_format": "json_schema response_schema response_mime_type",
    "structured_outputs": "guided_json guided_regex guided_choice guided_grammar guided_decoding "
    "structural_tag ebnf",
    "messages, with a system message": "system system_prompt system_instruction",
    "messages, with a part of type image_url": "multi_modal_data image_data",
}
_LACKING = (
    *("typical_p", "tfs_z", "top_a", "mirostat", "no_repeat_ngram_size", "repeat_last_n", "penalty_alpha"),
    *("early_stopping", "num_beams", "use_beam_search", "length_penalty", "thinking_budget"),
    *("add_special_tokens", "logits_processors", "extra_args", "lora", "lora_request", "lora_path"),
)
OTHER_ENGINES = {
    **{name: advice for name, advice in vllm_names.SAMPLING.items() if name not in _SAMPLING},
    **{name: f"use {ours}" for ours, theirs in _SPELLINGS.items() for name in theirs.split()},
    **dict.fromkeys(_LACKING, "a request in OpenAI's form has no such setting"),
}
"""Settings of vLLM, transformers, SGLang, llama.cpp, Ollama and hosted APIs, each with its remedy."""


def read_fields(url: object, raw_body: object) -> dict[str, Any]:
    """Return a body's fields without its nulls. Raise RequestError for one that would not be followed."""
    check.choice("url", url, list(KEYS))
    if not isinstance(raw_body, Mapping):
        raise check.refuse("body", raw_body, "an object")
    keys = KEYS[str(url)]
    body = {key: _int_if_whole(value) for key, value in raw_body.items() if value is not None}
    asking = [key for key, value in body.items() if value != _DEFAULTS.get(key)]
    remedies = OPENAI_ONLY | OTHER_ENGINES | (_RESPONSES_ONLY if url == RESPONSES else {})
    check.names(f"the body of {url}", asking, [*keys, *_CHANGE_NO_ANSWER], remedies)
    if keys[0] not in body:
        raise RequestError(f"the body of {url} lacks {keys[0]!r}")
    return body


def _int_if_whole(value: object) -> object:
    """Return 3.0 as 3, since a column of integers that has gaps is saved as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
