"""Embeddings and class scores. Each is a request that samples nothing and reads the final norm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
from jaxtyping import Float, Float32

from tpullm.base.arguments import request_check as check
from tpullm.base.progress import progress
from tpullm.batch.interventions import FINAL_NORM
from tpullm.engine.drivers.generation import Steppable, as_completed, check_requests
from tpullm.engine.model import LoadedModel
from tpullm.engine.validation import RequestValidator
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.request import RequestSpec
from tpullm.text.prompts import ParsedPrompt, refuse_if_far_too_long, split_prompts
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.weights.pooling import TextSettings, Vector, normalized


class EmbeddingPrompts:
    """Tokenizes a text as sentence-transformers would for this model, with its instruction and its limit."""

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
        before, after = map(list, tokenizer.ids_around_text)
        settings = self.settings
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


_READING = SamplingParams(max_tokens=0, capture=FINAL_NORM, detokenize=False)

HiddenStates = Float32[np.ndarray, "tokens hidden"]


@dataclass(frozen=True)
class Embedding:
    embedding: list[float]


@dataclass(frozen=True)
class Classification:
    probs: list[float]
    logits: list[float]


@dataclass(frozen=True)
class PoolingOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: Embedding | Classification | None
    """None if the request failed, and then `error` says why."""
    num_cached_tokens: int
    error: str | None = None


@dataclass(frozen=True)
class Pooler:
    read: Callable[[RequestValidator, object], ParsedPrompt]
    """Parses a prompt and sets `captured_from`. Positions before that may come from the prefix cache."""
    pool: Callable[[HiddenStates, int], Embedding | Classification]
    """Reduces the captured hidden states, given the position of the first."""

    def spec(self, validator: RequestValidator, prompt: object, params: object, lora: object) -> RequestSpec:
        """Check a prompt. `params` is ignored, and is there so that `check_requests` can call this."""
        return validator.spec(self.read(validator, prompt), _READING, lora)

    def result(self, output: RequestOutput) -> PoolingOutput:
        completion, pooled, error = output.outputs[0], None, None
        if completion.finish_reason != "length" or not output.captured:
            error = completion.error or "the request was aborted"
        else:
            states = output.captured[FINAL_NORM]
            pooled = self.pool(states, len(output.prompt_token_ids) - len(states))
        prompt_ids = output.prompt_token_ids
        return PoolingOutput(output.request_id, prompt_ids, pooled, output.num_cached_tokens, error)


def embedder(
    model: LoadedModel,
    pooling: object,
    normalize: bool | None,
    dimensions: int | None = None,
    prompt_name: str | None = None,
    instruction: str | None = None,
) -> Pooler:
    """Return the pooler of an embedding model. An argument that is None is left to the checkpoint."""
    settings = model.pooling
    check.choice("pooling", pooling, [None, "last", "mean"])
    if settings.obstacle:
        raise RequestError(f"this model cannot embed: {settings.obstacle}")
    if pooling and settings.layers and len(settings.modes) > 1:
        raise RequestError(f"this model's layers read the poolings {settings.modes}, so leave pooling out")
    modes = settings.modes if pooling is None else ("lasttoken" if pooling == "last" else "mean",)
    is_normalized = settings.normalize if normalize is None else check.flag("normalize", normalize)
    prompts = EmbeddingPrompts(model, prompt_name, instruction)

    def read(validator: RequestValidator, prompt: object) -> ParsedPrompt:
        prepared, instruction_length = prompts.prepare(prompt)
        parsed = validator.read(prepared)
        first, last = 0 if settings.include_prompt else instruction_length, len(parsed.layout.token_ids) - 1
        if first > last:
            raise RequestError("this model pools only the tokens after the instruction, and there are none")
        return replace(parsed, captured_from=last if modes == ("lasttoken",) else first)

    def project(states: HiddenStates, first_position: int) -> Vector:
        vector = np.concatenate([_pooled(mode, states, first_position) for mode in modes], dtype=np.float64)
        for layer in settings.layers:
            vector = layer(vector)
        return vector[: settings.truncate_dim]

    if dimensions is not None:
        width = len(project(np.ones((1, model.shape.hidden_size), np.float32), 0))
        check.integer("dimensions", dimensions, 1, width)

    def pool(states: HiddenStates, first_position: int) -> Embedding:
        vector = project(states, first_position)[:dimensions]
        return Embedding((normalized(vector) if is_normalized else vector).tolist())

    return Pooler(read, pool)


def classifier(model: LoadedModel) -> Pooler:
    if (head := model.pooling.classifier) is None or model.weights is None:
        raise RequestError("classify needs a model whose config.json names a ...ForSequenceClassification")
    score = model.weights.score

    def read(validator: RequestValidator, prompt: object) -> ParsedPrompt:
        parsed = validator.read(prompt)
        return replace(parsed, captured_from=_last_unpadded(head.pad_token_id, parsed.layout.token_ids))

    def pool(states: HiddenStates, first_position: int) -> Classification:
        probs = logits = score @ states[0].astype(np.float64)
        if head.problem_type == "single_label_classification":
            probs = np.exp(logits - np.logaddexp.reduce(logits))
        elif head.problem_type == "multi_label_classification":
            probs = np.exp(-np.logaddexp(0, -logits))
        return Classification(probs.tolist(), logits.tolist())

    return Pooler(read, pool)


def pool_all(
    engine: Steppable, pooler: Pooler, prompts: object, lora: object, on_error: str, use_tqdm: bool
) -> list[PoolingOutput]:
    """Pool each prompt as it ends, so that few prompts' hidden states are held at once."""
    make_spec = partial(pooler.spec, engine.validator)
    specs = check_requests(split_prompts(prompts), None, lora, on_error, make_spec)
    results = {}
    with progress("Pooling", len(specs), "prompt", show=use_tqdm) as bar:
        for index, output in as_completed(engine, enumerate(specs)):
            results[index] = pooler.result(output)
            bar.update()
    return [results[index] for index in range(len(specs))]


def _pooled(mode: str, states: HiddenStates, first_position: int) -> Float[np.ndarray, "hidden"]:
    """Reduce hidden states by one of sentence-transformers' modes."""
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.max(axis=0)
        case "mean_sqrt_len_tokens":
            return states.sum(axis=0, dtype=np.float64) / np.sqrt(len(states))
        case "weightedmean":
            return np.average(states, axis=0, weights=1.0 + first_position + np.arange(len(states)))
    return states.mean(axis=0, dtype=np.float64)


def _last_unpadded(pad_token_id: int | None, token_ids: Sequence[int]) -> int:
    """Return the position at which transformers reads a classifier."""
    return max((position for position, id_ in enumerate(token_ids) if id_ != pad_token_id), default=0)
