"""The forms that a prompt may take."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tpullm.base.arguments import is_array
from tpullm.base.arguments import request_check as check
from tpullm.batch.media import EncoderInput, ImageProcessor, Layout, Span
from tpullm.errors import PromptTooLongError, RequestError
from tpullm.text.replies import Turn
from tpullm.text.tokenizers.tokenizer import Tokenizer

_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "multi_modal_data", "cache_salt")
_ADVICE = {
    "role": "a conversation goes to engine.chat",
    "input_ids": "use prompt_token_ids",
    "inputs_embeds": "use prompt_embeds",
    "mm_processor_kwargs": "pass it to Engine(...)",
    **dict.fromkeys(["image", "images"], 'use multi_modal_data={"image": ...}'),
}
_CHUNK_CHARACTERS = 2**16
_MEDIA_ADVICE = dict.fromkeys(["video", "audio"], "tpullm reads text and still images only")


@dataclass(frozen=True)
class ParsedPrompt:
    layout: Layout
    text: str | None = None
    cache_salt: str | None = None
    scored_from: int = 1
    """The first position to get a prompt logprob."""
    turn: Turn | None = None
    """The assistant's turn that follows, if the prompt was made from messages."""
    num_routed: int = 0
    """How many of its tokens had their experts recorded in an earlier turn."""
    captured_from: int = 0
    """The first position whose activations are wanted."""


@dataclass(frozen=True)
class PromptTarget:
    """What reading a prompt needs to know of a model."""

    tokenizer: Tokenizer | None
    images: ImageProcessor | None
    vocab_size: int
    hidden_size: int
    max_model_len: int
    block_size: int


Prompt = str | Sequence[int] | np.ndarray | Mapping[str, object] | ParsedPrompt


def read_prompt(prompt: object, model: PromptTarget) -> ParsedPrompt:
    """Check a prompt in any of its forms. If it has both text and ids, the ids are what runs."""
    if isinstance(prompt, ParsedPrompt):
        return prompt
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    elif not isinstance(prompt, Mapping):
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise check.refuse("a prompt", prompt, "a string, a list of token ids or a dict")
        prompt = {"prompt_token_ids": prompt}
    check.names("a prompt", prompt, _KEYS, _ADVICE)
    text, salt = (check.optional_text(key, prompt.get(key)) for key in ("prompt", "cache_salt"))
    ids, images = prompt.get("prompt_token_ids"), _images(prompt.get("multi_modal_data"))
    if prompt.get("prompt_embeds") is not None:
        if ids is not None or images:
            raise RequestError("prompt_embeds is the whole prompt, so it takes no prompt_token_ids or images")
        layout = _embedded(prompt["prompt_embeds"], model)
    else:
        if ids is None and text is None:
            raise RequestError("a prompt dict needs 'prompt', 'prompt_token_ids' or 'prompt_embeds'")
        refuse_if_far_too_long(text if ids is None else ids, model.tokenizer, model.max_model_len)
        source = (text or "") if ids is None else check.token_ids("prompt_token_ids", ids, model.vocab_size)
        layout = _laid_out(source, images, model)
    if not layout.token_ids:
        raise RequestError("the prompt is empty; it needs at least one token")
    return ParsedPrompt(layout, text, salt)


def refuse_if_far_too_long(source: object, tokenizer: Tokenizer | None, max_model_len: int) -> None:
    """Spare a huge text or list the cost of being read whole. The exact length is checked later."""
    count = 0
    if not isinstance(source, str):
        count = len(source) if isinstance(source, list | tuple) else 0
    elif tokenizer and len(source) > max(_CHUNK_CHARACTERS, 8 * max_model_len):
        for start in range(0, len(source), _CHUNK_CHARACTERS):
            piece = source[start : start + _CHUNK_CHARACTERS].encode(errors="replace").decode()
            count += len(tokenizer.encode(piece, add_special_tokens=False))
            if count > 2 * max_model_len:
                break
    # Cutting a text adds a few tokens, but never doubles them.
    if count > 2 * max_model_len:
        size = f"{len(source):,} characters" if isinstance(source, str) else f"{count} tokens"
        raise PromptTooLongError(
            f"a prompt of {size} leaves no room for output under max_model_len={max_model_len}; "
            "shorten it, or raise max_model_len"
        )


def _images(media: object) -> Sequence[object]:
    if media is None:
        return ()
    if not isinstance(media, Mapping):
        raise check.refuse("multi_modal_data", media, 'a dict such as {"image": picture}')
    check.names("multi_modal_data", media, ["image"], _MEDIA_ADVICE)
    if (images := media.get("image")) is None:
        return ()
    return images if isinstance(images, (list, tuple)) else [images]


def _laid_out(source: str | tuple[int, ...], images: Sequence[object], model: PromptTarget) -> Layout:
    if isinstance(source, str) and model.tokenizer is None:
        raise RequestError("this engine has no tokenizer, so a prompt must be a list of token ids")
    if images and model.images is None:
        raise RequestError("the prompt has an image, and this model reads text only")
    # A placeholder in a text has lost its picture. Bare ids may be a model's own output, and run as they are.
    if model.images and (images or isinstance(source, str)):
        layout = model.images.lay_out(source, images, model.max_model_len - 1)
    elif isinstance(source, str):
        assert model.tokenizer
        layout = Layout(tuple(model.tokenizer.encode(source)))
    else:
        layout = Layout(source)
    check.token_ids("prompt_token_ids", layout.token_ids, model.vocab_size)
    return layout


def _embedded(prompt_embeds: object, model: PromptTarget) -> Layout:
    """Make an encoder input of each block, so that prompts that begin alike share blocks."""
    embeds, size = check.floats("prompt_embeds", prompt_embeds, "tokens", "hidden"), model.block_size
    if embeds.shape[1] != model.hidden_size:
        raise RequestError(
            f"prompt_embeds has shape {embeds.shape}, and the hidden size is {model.hidden_size}"
        )
    pieces = {start: embeds[start : start + size] for start in range(0, len(embeds), size)}
    spans = tuple(Span(start, EncoderInput.of(piece, len(piece))) for start, piece in pieces.items())
    return Layout((0,) * len(embeds), spans)


def split_prompts(prompts: object) -> Sequence[object]:
    """Return a list of prompts, given one or many."""
    if is_array(prompts):
        prompts = np.asarray(prompts).tolist()
    if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def split_conversations(messages: object) -> Sequence[object]:
    """Return a list of conversations, given one or many."""
    wanted = 'a list such as [{"role": "user", "content": "Hi"}], or a list of those'
    items = check.items("messages", messages, wanted)
    return items if not items or isinstance(items[0], (list, tuple)) else [list(items)]
