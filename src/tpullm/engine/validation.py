"""Checks a request against the model and the pool, so that whatever is taken can run."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tpullm.base.arguments import request_check as check
from tpullm.batch import interventions
from tpullm.batch.inputs import Adapter
from tpullm.batch.interventions import EMBED, EXPERTS, PAIRWISE, RESID_POST, TracedFunction, site_name
from tpullm.batch.media import Span
from tpullm.engine.compression import check_compression
from tpullm.engine.model import LoadedModel, SiteTracer
from tpullm.errors import PromptTooLongError, RequestError
from tpullm.outputs import Finish
from tpullm.params import SamplingParams
from tpullm.sched.points import CompressionPoints
from tpullm.sched.request import NO_REQUEST_INTERVENTIONS, RequestInterventions, RequestSpec, SiteEdit
from tpullm.sched.rules import Rules
from tpullm.text.chat_prompts import ChatFactory
from tpullm.text.conversation import Conversation
from tpullm.text.grammar.compiler import is_answer, request_grammar
from tpullm.text.prompts import ParsedPrompt, PromptTarget, read_prompt
from tpullm.text.replies import Reply, Turn
from tpullm.text.tokenizers.detokenizer import Detokenizer


class RequestValidator:
    def __init__(self, model: LoadedModel, max_logprobs: int, tool_call_parser: str = "auto") -> None:
        self._model, self._limits, self._vocabulary = model, model.limits, model.vocabulary
        self.max_logprobs = min(max_logprobs, model.vocabulary.num_tokens)
        vocab_size, hidden_size, limits = model.vocabulary.size, model.shape.hidden_size, model.limits
        self._target = PromptTarget(
            model.tokenizer, model.images, vocab_size, hidden_size, limits.max_model_len, limits.block_size
        )
        self.chats = ChatFactory(self._target, model.vocabulary.eos_token_ids, tool_call_parser)
        self.adapters: dict[str, Adapter] = {}
        self._versions: dict[str, int] = {}

    def spec(self, prompt: object, params: object, lora: object = None) -> RequestSpec:
        """Resolve a request against the model, or raise RequestError. Nothing changes."""
        params = self._model.default_params if params is None else params
        if not isinstance(params, SamplingParams):
            raise check.refuse("sampling_params", params, "a SamplingParams or None")
        self._check_params(params)
        self._check_layers(params)
        adapter, parsed = self.adapter(lora), self.read(prompt)
        layout = parsed.layout
        max_tokens, at_max_tokens = self._output_limit(len(layout.token_ids), params)
        self._check_spans(layout.spans, params)
        if adapter and adapter.changes_tower and any(span.input.is_picture for span in layout.spans):
            raise RequestError(
                f"the adapter {lora!r} changes the vision tower, which tpullm cannot adapt, so it takes no "
                "image; merge it into the model with PEFT's merge_and_unload()"
            )
        spec = RequestSpec(
            parsed.text,
            layout.token_ids,
            parsed.cache_salt,
            params,
            self._rules(parsed, params, max_tokens, at_max_tokens),
            layout.spans,
            layout.positions,
            adapter,
            parsed.scored_from,
            request_interventions(self._model, params, parsed),
            self._first_token_text(layout.token_ids, params),
        )
        if params.kv_compression:
            check_compression(self._model, spec)
        return spec

    def read(self, prompt: object) -> ParsedPrompt:
        if isinstance(prompt, Conversation):
            prompt = prompt.as_prompt(self.chats)
            check.token_ids("the conversation", prompt.layout.token_ids, self._vocabulary.size)
        return read_prompt(prompt, self._target)

    def name_adapter(self, name: str, adapter: Adapter) -> None:
        self._versions[name] = self._versions.get(name, -1) + 1
        self.adapters[name] = replace(adapter, version=self._versions[name])

    def adapter(self, name: object) -> Adapter | None:
        if name is not None and not (isinstance(name, str) and name in self.adapters):
            raise check.refuse("lora", name, f"a name given to add_lora, one of {sorted(self.adapters)}")
        return None if name is None else self.adapters[name]

    def _rules(self, parsed: ParsedPrompt, params: SamplingParams, max_tokens: int, at_max: Finish) -> Rules:
        tokenizer, new_decoder = self._model.tokenizer, None
        if tokenizer and params.detokenize:
            new_decoder = partial(Detokenizer, tokenizer, parsed.layout.token_ids, params.skip_special_tokens)
        reply, stop_tokens = self._reply(parsed, params), self._stop_tokens(params)
        return Rules(
            params,
            max_tokens,
            at_max,
            stop_tokens=stop_tokens,
            ending_ids=(*self._vocabulary.eos_token_ids, *(params.stop_token_ids or ())),
            bad_sequences=self._bad_sequences(params.bad_words or ()),
            grammar=request_grammar(self._model.compile_grammar, params, reply, stop_tokens),
            new_decoder=new_decoder,
            reply=reply,
        )

    def _output_limit(self, length: int, params: SamplingParams) -> tuple[int, Finish]:
        """Return the most tokens that a sample may gain, and how it ends when it has."""
        limits = self._limits
        shortest = length if params.max_tokens == 0 else length + 1
        if shortest > limits.max_model_len:
            raise PromptTooLongError(
                f"a prompt of {length} tokens leaves no room for output under "
                f"max_model_len={limits.max_model_len}; shorten it, or raise max_model_len"
            )
        if length > (capacity := self._capacity(length, params)):
            raise PromptTooLongError(
                f"a prompt of {length} tokens does not fit the KV pool, which holds {limits.capacity} "
                f"(num_blocks={limits.num_blocks}, block_size={limits.block_size}); "
                "shorten it, or raise num_blocks"
            )
        if params.max_tokens == 0:
            return 0, Finish("length")
        wanted = min(params.max_tokens or limits.max_model_len, limits.max_model_len - length)
        in_pool = capacity + 1 - length  # the last token needs no slot
        return (wanted, Finish("length")) if wanted <= in_pool else (in_pool, Finish("length", "kv_capacity"))

    def _capacity(self, length: int, params: SamplingParams) -> int:
        """Count the tokens that a request can compute with the pool to itself."""
        limits = self._limits
        if params.kv_compression is None:
            return limits.capacity
        points = CompressionPoints.of(params.kv_compression, length)
        most_slots = partial(points.most_slots, block_size=limits.block_size)
        return bisect_right(range(1, limits.max_model_len + 1), limits.capacity, key=most_slots)

    def _check_params(self, params: SamplingParams) -> None:
        if not self._model.has_head and (params.max_tokens != 0 or params.prompt_logprobs is not None):
            raise RequestError("this model has no LM head, so it gives no tokens; use embed or classify")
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
        captured = None if isinstance(params.hidden_states, str) else params.hidden_states
        for name, layers in (("hidden_states", captured), ("steering", params.steering)):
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
        largest = max((span.input.num_tokens for span in spans), default=0)
        if largest > self._limits.encoder_budget:
            raise RequestError(
                f"an image takes {largest} tokens, over the encoder's budget of "
                f"{self._limits.encoder_budget}; lower its resolution with mm_processor_kwargs"
            )
        if spans and not spans[0].input.is_picture and self._model.shape.needs_token_ids:
            raise RequestError("this model embeds token ids in every layer, so it cannot take prompt_embeds")
        if self._limits.drops_blocks and any(span.bidirectional for span in spans):
            raise RequestError("an image whose tokens all see each other cannot be used with drop_blocks")
        budget = self._limits.max_num_batched_tokens
        indivisible = max((span.input.num_tokens for span in spans if span.bidirectional), default=0)
        if indivisible > budget:
            raise RequestError(
                f"an image's {indivisible} tokens all see each other, so they need one step, and "
                f"max_num_batched_tokens is {budget}; raise it"
            )
        if spans and not spans[0].input.is_picture and params.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs needs token ids to score, and prompt_embeds has none")

    def _first_token_text(self, token_ids: Sequence[int], params: SamplingParams) -> str | None:
        tokenizer = self._model.tokenizer
        if tokenizer is None or params.prompt_logprobs is None or not params.detokenize:
            return None
        return tokenizer.token_bytes(token_ids[0]).decode(errors="replace")

    def _stop_tokens(self, params: SamplingParams) -> Mapping[int, Finish]:
        eos_ids = () if params.ignore_eos else self._vocabulary.eos_token_ids
        stops = {token: Finish("stop", token) for token in (*eos_ids, *(params.stop_token_ids or ()))}
        return stops | {token: Finish("stop") for token in eos_ids[:1]}

    def _bad_sequences(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Tokenize each word as it is spelt at the start of a text and after a space."""
        tokenizer = self._model.tokenizer
        if tokenizer is None:
            return ()
        stripped = [word.lstrip() for word in words if word.strip()]
        spellings = {*words, *stripped, *(" " + word for word in stripped)}
        sequences = {tuple(tokenizer.encode(text, add_special_tokens=False)) for text in spellings}
        return tuple(sorted(ids for ids in sequences if ids and max(ids) < self._vocabulary.size))

    def _reply(self, parsed: ParsedPrompt, params: SamplingParams) -> Reply | None:
        if (turn := parsed.turn) is None:
            if (dialect := self.chats.dialect()) is None:
                return None
            turn = Turn(dialect)
        form = params.structured_outputs
        # An answer in a given form is content, however much of it looks like a call.
        if turn.tools and is_answer(form, turn):
            turn = replace(turn, calls_alone=True)
        has_no_calls = form and not turn.tools and form.source[0] not in ("grammar", "structural_tag")
        with_calls = turn.choice != "none" and not has_no_calls
        return Reply(turn, parsed.layout.token_ids, params.skip_special_tokens, with_calls)


def request_interventions(
    model: LoadedModel, params: SamplingParams, prompt: ParsedPrompt
) -> RequestInterventions:
    """Resolve a request's captures and edits, `hidden_states` and `steering` among them.

    Raises RequestError for a wrong name. A function that raises ends its request, and not this call.
    """
    at_sites = params.capture or params.edit or params.hidden_states or params.steering
    if not (at_sites or params.logits_transform or params.record_choices or params.entropy):
        return NO_REQUEST_INTERVENTIONS
    tracer, num_layers = model.site_tracer, model.shape.num_layers
    if tracer is None:
        raise RequestError("this engine runs no model, so it has no activations")
    if model.fixed_programs and (params.capture or params.edit):
        raise RequestError(
            "capture and edit cannot be used with deterministic=True on these kernels, since they would "
            "change how other requests are rounded; use the native kernels, or hidden_states and steering"
        )
    routed = [site for site in tracer.sites if site.endswith(EXPERTS)]
    offered = dict.fromkeys(site for site in tracer.sites if not site.endswith(EXPERTS))
    captured = interventions.matching("capture", params.capture or (), offered)
    functions = interventions.edits_by_site(params.edit or {}, offered)
    read = [site for function in functions.values() for site in interventions.reads_of(function)]
    _check_paged([*captured, *functions, *read], prompt)

    layers = range(num_layers) if params.hidden_states == "all" else params.hidden_states or ()
    hidden_state_sites = [site_name(int(layer), RESID_POST) for layer in layers]
    all_captured = [*captured, *hidden_state_sites]
    harvests = params.max_tokens == 0 and params.prompt_logprobs is None and not params.record_choices
    depth = interventions.depth_of(all_captured, num_layers) if harvests and all_captured else 0

    edits = [
        SiteEdit(site_name(layer, RESID_POST), TracedFunction.steering(vector))
        for layer, vector in (params.steering or {}).items()
    ]
    edits += _traced(tracer, functions)
    if depth:  # what lies past its last layer cannot fail it
        depth_of = partial(interventions.depth_of, num_layers=num_layers)
        edits = [edit for edit in edits if edit.function.error or depth_of([edit.site]) <= depth]
    return RequestInterventions(
        captured=tuple(captured),
        hidden_state_sites=tuple(hidden_state_sites),
        routed=tuple(routed) if params.record_choices else (),
        first=prompt.captured_from if all_captured else prompt.num_routed,
        edits=tuple(edits),
        transform=tracer.transform(params.logits_transform) if params.logits_transform else None,
        depth=depth,
    )


def _traced(tracer: SiteTracer, functions: Mapping[str, Callable]) -> list[SiteEdit]:
    """Trace each site's function. One that serves many layers is traced once for each kind and shape."""
    traced, edits = dict[object, TracedFunction](), []
    for site, function in sorted(functions.items()):
        use = id(function), interventions.layer_and_kind(site)[1], tracer.sites[site]
        if use not in traced:
            traced[use] = tracer.edit(site, function).reading(interventions.reads_of(function))
        edits.append(SiteEdit(site, traced[use]))
    return edits


def _check_paged(sites: Sequence[str], prompt: ParsedPrompt) -> None:
    if pairwise := [site for site in sites if site.endswith(PAIRWISE)]:
        raise RequestError(
            f"{pairwise[0]} cannot be had while generating, since a paged kernel never holds it; "
            "use engine.model.apply"
        )
    spans = prompt.layout.spans
    if EMBED in sites and spans and not spans[0].input.is_picture:
        raise RequestError(f"prompt_embeds takes the place of {EMBED!r}; use 'layers.0.resid_pre'")
