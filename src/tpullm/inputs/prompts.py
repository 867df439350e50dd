"""The forms that a prompt may take."""

import numbers
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tpullm.arguments import is_array
from tpullm.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.inputs.tokenizer import Tokenizer

Prompt = str | Sequence[int] | np.ndarray | Mapping[str, object]

_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_ADVICE = {
    "multi_modal_data": "this model reads text only",
    "prompt_embeds": "this model reads text only",
    "role": "a conversation goes to engine.chat",
    "input_ids": "use prompt_token_ids",
}


def read_prompt(
    prompt: object, tokenizer: Tokenizer | None, vocab_size: int
) -> tuple[str | None, tuple[int, ...], str | None]:
    """A prompt's text, token ids and cache salt. Given both text and ids, the ids are what runs."""
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    elif not isinstance(prompt, Mapping):
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise check.refuse("a prompt", prompt, "a string, a list of token ids or a dict")
        prompt = {"prompt_token_ids": prompt}
    check.names("a prompt", prompt, _KEYS, _ADVICE)
    text, salt = (check.optional_text(key, prompt.get(key)) for key in ("prompt", "cache_salt"))
    ids = prompt.get("prompt_token_ids")
    if ids is None:
        if text is None:
            raise RequestError("a prompt dict needs 'prompt' or 'prompt_token_ids'")
        if tokenizer is None:
            raise RequestError("this engine has no tokenizer, so a prompt must be a list of token ids")
        ids = tokenizer.encode(text)
    token_ids = check.token_ids("prompt_token_ids", ids, vocab_size)
    if not token_ids:
        raise RequestError("the prompt is empty; it needs at least one token")
    return text, token_ids, salt


def split_prompts(prompts: object) -> Sequence[object]:
    """One prompt or many, as many."""
    if is_array(prompts):
        prompts = np.asarray(prompts).tolist()
    if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def split_conversations(messages: object) -> Sequence[object]:
    """One conversation or many, as many."""
    items = check.items(
        "messages", messages, 'a list such as [{"role": "user", "content": "Hi"}], or a list of those'
    )
    return items if not items or isinstance(items[0], (list, tuple)) else [list(items)]
