"""Tokenizes a text as sentence-transformers would for this model, with its instruction and its limit."""

from collections.abc import Mapping
from itertools import takewhile

from tpullm.base.arguments import request_check as check
from tpullm.engine.model import LoadedModel
from tpullm.errors import RequestError
from tpullm.text.prompts import refuse_if_far_too_long
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.weights.embedding_text import TextSettings


class EmbeddingPrompts:
    def __init__(self, model: LoadedModel, prompt_name: str | None, instruction: str | None) -> None:
        settings = self.settings = model.pooling.text
        self.tokenizer, self.max_model_len = model.tokenizer, model.limits.max_model_len
        check.choice("prompt_name", prompt_name, [None, *settings.prompts])
        check.optional_text("instruction", instruction)
        if prompt_name is not None and instruction is not None:
            raise RequestError("prompt_name names one of the model's instructions, so give it or instruction")
        self.is_requested = prompt_name is not None or instruction is not None
        """Whether the caller chose the instruction, and not the checkpoint."""
        if instruction is None:
            instruction = settings.prompts.get(prompt_name or settings.default_prompt_name or "", "")
        self.instruction = instruction

    def prepare(self, prompt: object) -> tuple[object, int]:
        """Return the prompt to run, and how many of its first tokens are the instruction's.

        Only a plain text is rewritten. Token ids, and a text with pictures, run as they are.
        """
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not _is_plain_text(fields) or self.tokenizer is None:
            if self.is_requested and self.instruction:
                raise RequestError("an instruction goes before a plain text; write it into any other prompt")
            return prompt, 0
        assert isinstance(fields, Mapping)
        if self.settings == TextSettings() and not self.instruction:  # as for any model that generates
            return prompt, 0
        text, limit = fields["prompt"], self.settings.max_length
        if limit is None or limit > self.max_model_len:
            refuse_if_far_too_long(text, self.tokenizer, self.max_model_len)
        if self.settings.message_format:
            return {**fields, "prompt_token_ids": self._message_ids(self.tokenizer, text)}, 0
        ids = self._text_ids(self.tokenizer, self.instruction + text)
        return {**fields, "prompt_token_ids": ids}, self._instruction_length(self.tokenizer)

    def _text_ids(self, tokenizer: Tokenizer, text: str) -> list[int]:
        before, after = self._special_tokens(tokenizer)
        ids = tokenizer.encode(self._cased(text), add_special_tokens=False)
        return [*before, *self._truncated(ids, len(before) + len(after)), *after]

    def _instruction_length(self, tokenizer: Tokenizer) -> int:
        if not self.instruction:
            return 0
        ids = self._text_ids(tokenizer, self.instruction)
        return len(ids) - (ids[-1] in tokenizer.special_token_ids)

    def _special_tokens(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        """Return the tokens that go before a text, and those that go after it."""
        whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        start, settings = whole.index(bare[0]), self.settings
        before, after = whole[:start], whole[start + len(bare) :]
        if settings.add_bos_token is not None:
            before = _only_if(settings.add_bos_token, tokenizer.bos_token_id)
        if settings.add_eos_token is not None:
            after = _only_if(settings.add_eos_token, tokenizer.eos_token_id)
        elif settings.expects_eos and not after:
            raise RequestError(
                "tokenizer_config.json has add_eos_token, and tokenizer.json adds no such token, so versions "
                "of sentence-transformers embed a text differently; correct one of the files, or pass the "
                "token ids that the model was trained on"
            )
        return before, after

    def _message_ids(self, tokenizer: Tokenizer, text: str) -> list[int]:
        """A message that is cut keeps the end of the template, since the last token may be the pooled one."""
        ids = self._rendered(tokenizer, text)
        if len(kept := self._truncated(ids, 0)) == len(ids):
            return ids
        endings = (reversed(self._rendered(tokenizer, filler)) for filler in ("a", "b c"))
        num_shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*endings, strict=False))))
        num_restored = min(num_shared, len(kept))
        return kept[: len(kept) - num_restored] + ids[len(ids) - num_restored :]

    def _rendered(self, tokenizer: Tokenizer, text: str) -> list[int]:
        def message(role: str, content: str) -> dict[str, object]:
            is_flat = self.settings.message_format == "flat"
            return {"role": role, "content": content if is_flat else [{"type": "text", "text": content}]}

        messages = [message("system", self._cased(self.instruction))] if self.instruction else []
        messages.append(message("user", self._cased(text)))
        return tokenizer.apply_chat_template(messages, **self.settings.template_options)

    def _cased(self, text: str) -> str:
        return text.lower() if self.settings.lower_case else text

    def _truncated(self, ids: list[int], num_reserved: int) -> list[int]:
        if self.settings.max_length is None:
            return ids
        excess = max(0, len(ids) + num_reserved - self.settings.max_length)
        return ids[excess:] if self.settings.truncation_side == "left" else ids[: max(0, len(ids) - excess)]


def _is_plain_text(prompt: object) -> bool:
    if not isinstance(prompt, Mapping) or not isinstance(prompt.get("prompt"), str):
        return False
    return all(value is None for key, value in prompt.items() if key not in ("prompt", "cache_salt"))


def _only_if(is_wanted: bool, token_id: int | None) -> list[int]:
    return [token_id] if is_wanted and token_id is not None else []
