"""Checks a request against the model and the pool, so that whatever is taken can run."""

from collections.abc import Mapping, Sequence
from functools import partial

from tpullm.adapters import Adapter
from tpullm.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.inputs.detokenizer import Detokenizer
from tpullm.inputs.messages import split_images
from tpullm.inputs.prompts import read_prompt
from tpullm.media import Span
from tpullm.model_source import LoadedModel
from tpullm.outputs import Finish
from tpullm.params import SamplingParams
from tpullm.request import Order
from tpullm.sampling.grammar import Grammar
from tpullm.sampling.rules import Rules


class Intake:
    def __init__(self, model: LoadedModel, max_logprobs: int) -> None:
        self._model, self._limits, self._vocabulary = model, model.limits, model.vocabulary
        self.max_logprobs = min(max_logprobs, model.vocabulary.num_tokens)
        self.adapters: dict[str, Adapter] = {}

    def order(self, prompt: object, params: object, lora: object = None) -> Order:
        """Raises RequestError, having changed nothing."""
        params = self._model.default_params if params is None else params
        if not isinstance(params, SamplingParams):
            raise check.refuse("sampling_params", params, "a SamplingParams or None")
        self._check_params(params)
        self._check_layers(params)
        adapter, reading = self.adapter(lora), read_prompt(prompt, self._model)
        token_ids, spans = reading.layout.token_ids, reading.layout.spans
        max_tokens, at_max_tokens = self._room(len(token_ids), params)
        self._check_spans(spans, params)

        tokenizer, eos_ids = self._model.tokenizer, self._vocabulary.eos_token_ids
        rules = Rules(
            params,
            max_tokens,
            at_max_tokens,
            stop_tokens=self._stop_tokens(params),
            ending_ids=(*eos_ids, *(params.stop_token_ids or ())),
            bad_sequences=self._bad_sequences(params.bad_words or ()),
            grammar=self._grammar(params),
            new_decoder=(
                partial(Detokenizer, tokenizer, token_ids, params.skip_special_tokens)
                if tokenizer and params.detokenize
                else None
            ),
        )
        positions, salt = reading.layout.positions, reading.cache_salt
        return Order(
            reading.text, token_ids, salt, params, rules, spans, positions, adapter, reading.scored_from
        )

    def adapter(self, name: object) -> Adapter | None:
        if name is not None and not (isinstance(name, str) and name in self.adapters):
            raise check.refuse("lora", name, f"a name given to add_lora, one of {sorted(self.adapters)}")
        return None if name is None else self.adapters[name]

    def chat_order(
        self, messages: object, params: object, lora: object, options: Mapping[str, object], variables: object
    ) -> Order:
        """`options` and the user's `variables` go to the chat template."""
        tokenizer = self._model.tokenizer
        if tokenizer is None:
            raise RequestError("chat needs a tokenizer, and this engine has none")
        variables = {} if variables is None else variables
        taken = {*options, "messages", "tokenize", "self"}
        if not isinstance(variables, Mapping) or not all(
            isinstance(key, str) and key not in taken for key in variables
        ):
            raise check.refuse(
                "chat_template_kwargs", variables, f"a dict of variables other than {sorted(taken)}"
            )
        conversation, images = split_images(check.items("a conversation", messages, "a list of messages"))
        if images and self._model.images is None:
            raise RequestError("a message has an image, and this model reads text only")
        text = tokenizer.apply_chat_template(conversation, tokenize=False, **options, **variables)
        # The template writes the BOS, if the model wants one.
        prompt = {"prompt": text, "multi_modal_data": {"image": images}}
        return self.order(read_prompt(prompt, self._model, add_special_tokens=False), params, lora)

    def _room(self, length: int, params: SamplingParams) -> tuple[int, Finish]:
        """The most tokens that a sample may gain, and how it ends when it has."""
        limits = self._limits
        if length >= limits.max_model_len:
            raise RequestError(
                f"a prompt of {length} tokens leaves no room for output under "
                f"max_model_len={limits.max_model_len}; "
                "shorten it, or raise max_model_len"
            )
        if length > limits.capacity:
            raise RequestError(
                f"a prompt of {length} tokens does not fit the KV pool, which holds {limits.capacity} "
                f"(num_blocks={limits.num_blocks}, block_size={limits.block_size}); "
                "shorten it, or raise num_blocks"
            )
        wanted = min(params.max_tokens or limits.max_model_len, limits.max_model_len - length)
        in_pool = limits.capacity + 1 - length  # the last token needs no slot
        return (wanted, Finish("length")) if wanted <= in_pool else (in_pool, Finish("length", "kv_capacity"))

    def _check_params(self, params: SamplingParams) -> None:
        for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count is not None and count > self.max_logprobs:
                raise RequestError(
                    f"{name}={count} is above this engine's limit of {self.max_logprobs}, "
                    "which is max_logprobs or the size of the vocabulary"
                )
        for name, ids in (
            ("stop_token_ids", params.stop_token_ids),
            ("allowed_token_ids", params.allowed_token_ids),
            ("logit_bias", params.logit_bias),
        ):
            if ids and max(ids) >= self._vocabulary.num_tokens:
                raise RequestError(
                    f"{name} holds {max(ids)}, but this model's token ids are below "
                    f"{self._vocabulary.num_tokens}"
                )
        if self._model.tokenizer is None and (params.stop or params.bad_words):
            raise RequestError(
                f"{'stop' if params.stop else 'bad_words'} needs a tokenizer, and this engine has none; "
                "use stop_token_ids or logit_bias"
            )

    def _check_layers(self, params: SamplingParams) -> None:
        shape = self._model.shape
        for name, layers in (("hidden_states", params.hidden_states), ("steering", params.steering)):
            if layers and max(layers) >= shape.num_layers:
                raise RequestError(
                    f"{name} names layer {max(layers)}, but this model has {shape.num_layers}, counted from 0"
                )
        for layer, vector in (params.steering or {}).items():
            if len(vector) != shape.hidden_size:
                raise RequestError(
                    f"steering[{layer}] has {len(vector)} values, and the hidden size is {shape.hidden_size}"
                )

    def _check_spans(self, spans: Sequence[Span], params: SamplingParams) -> None:
        if (
            largest := max((span.input.num_tokens for span in spans), default=0)
        ) > self._limits.encoder_budget:
            raise RequestError(
                f"an image takes {largest} tokens, over the encoder's budget of "
                f"{self._limits.encoder_budget}; lower its resolution with mm_processor_kwargs"
            )
        if spans and not spans[0].input.is_picture and params.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs needs token ids to score, and prompt_embeds has none")

    def _stop_tokens(self, params: SamplingParams) -> Mapping[int, Finish]:
        eos_ids = () if params.ignore_eos else self._vocabulary.eos_token_ids
        stops = {token: Finish("stop", token) for token in (*eos_ids, *(params.stop_token_ids or ()))}
        return stops | {token: Finish("stop") for token in eos_ids[:1]}

    def _bad_sequences(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is spelt at the start of a text and after a space."""
        tokenizer = self._model.tokenizer
        if tokenizer is None:
            return ()
        spellings = {
            *words,
            *(space + word.lstrip() for word in words if word.strip() for space in ("", " ")),
        }
        sequences = {tuple(tokenizer.encode(text, add_special_tokens=False)) for text in spellings}
        return tuple(sorted(s for s in sequences if s and max(s) < self._vocabulary.size))

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        if params.structured_outputs is None:
            return None
        if self._model.compile_grammar is None:
            raise RequestError(
                "structured_outputs needs a tokenizer and an EOS token, and this engine lacks one"
            )
        return self._model.compile_grammar(*params.structured_outputs.source)
