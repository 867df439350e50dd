"""An engine as a model for lm-evaluation-harness. It needs the `eval` extra."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tpullm.base.arguments import config_check, request_check
from tpullm.engine.drivers.scoring import Score, encode_context, token_pair
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError, RequestError, TpullmError
from tpullm.params import SamplingParams
from tpullm.sched.rules import Text
from tpullm.text.tokenizers.tokenizer import Detokenizer

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise TpullmError("this needs lm-evaluation-harness: install 'tpullm[eval]'") from error

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_BEAMS = ("num_beams", "length_penalty")


@dataclass(frozen=True)
class _Generation:
    prompt: Sequence[int]
    params: SamplingParams
    num_beams: int
    length_penalty: float


class HarnessModel(LM):
    """The model for `lm_eval.simple_evaluate`. As in the harness's own, long contexts lose their start."""

    def __init__(self, engine: Engine, *, lora: str | None = None) -> None:
        super().__init__()
        if not isinstance(engine, Engine):
            raise config_check.refuse("engine", engine, "a tpullm.Engine")
        if engine.tokenizer is None:
            raise ConfigError("the harness's tasks are text, and this engine has no tokenizer")
        self._engine, self._tokenizer, self._lora = engine, engine.tokenizer, lora
        self._max_input_len = engine.max_model_len - 1

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        scores = self._scores([token_pair(self._engine.core.model, *request.args) for request in requests])
        return [(score.total, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        (start,), _ = token_pair(self._engine.core.model, [], [])
        # The harness's own models score a text's BOS too, after the one that starts the first window.
        encoded = [encode_context(self._tokenizer, request.args[0]) for request in requests]
        texts = [list(get_rolling_token_windows(ids, start, self._max_input_len - 1, 1)) for ids in encoded]
        scores = iter(self._scores([make_disjoint_window(window) for text in texts for window in text]))
        return [sum(next(scores).total for _ in text) for text in texts]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        generations = [self._generation(*request.args) for request in requests]
        sampled = [generation for generation in generations if generation.num_beams == 1]
        prompts = [generation.prompt for generation in sampled]
        params = [generation.params for generation in sampled]
        outputs = self._engine.generate(prompts, params, lora=self._lora)
        samples = [output.outputs[0] for output in outputs]
        if failure := next((sample.error for sample in samples if sample.error), None):
            raise RequestError(f"generating failed: {failure}")
        texts = (sample.text for sample in samples)
        return [
            next(texts) if generation.num_beams == 1 else self._best_beam(generation)
            for generation in generations
        ]

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, object]], add_generation_prompt: bool = True
    ) -> str:
        return self._tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of rendered prompts by this."""
        sample = [{"role": "user", "content": "?"}]
        return f"tpullm-{zlib.crc32(self.apply_chat_template(sample).encode()):08x}"

    def _generation(self, context: str, settings: Mapping[str, Any]) -> _Generation:
        options = normalize_gen_kwargs(dict(settings))
        known = ["until", "max_gen_toks", "do_sample", *_SAMPLING, *_BEAMS]
        request_check.names("generation_kwargs", options, known, {})
        sampling = {"temperature": 0, **{name: options[name] for name in _SAMPLING if name in options}}
        stop = list(filter(None, options["until"]))
        params = SamplingParams(max_tokens=options["max_gen_toks"], stop=stop, **sampling)
        num_beams = request_check.integer("num_beams", options.get("num_beams", 1), 1)
        if num_beams > 1 and (params.temperature or params.repetition_penalty != 1 or self._lora):
            raise RequestError(f"num_beams={num_beams} cannot go with sampling, repetition_penalty or lora")
        prompt = self._tail(encode_context(self._tokenizer, context), options["max_gen_toks"] - 1)
        return _Generation(prompt, params, num_beams, options.get("length_penalty", 1.0))

    def _best_beam(self, generation: _Generation) -> str:
        """Search one prompt at a time, so that its beams keep their blocks in the prefix cache."""
        ((best, *_),) = self._engine.beam_search(
            [generation.prompt],
            beam_width=generation.num_beams,
            max_tokens=generation.params.max_tokens or 1,
            length_penalty=generation.length_penalty,
        )
        decoder = Detokenizer(self._tokenizer, generation.prompt, skip_special_tokens=True)
        text = Text(decoder, generation.params.stop or (), include_stop=False)
        token_ids = best.token_ids[: -1 if best.finish_reason == "stop" else None]
        if not any(text.push(token_id, may_stop=True) for token_id in token_ids):
            text.flush()
        return "".join(text.pieces)

    def _scores(self, pairs: Sequence[tuple[Sequence[int], ...]]) -> list[Score]:
        contexts = [self._tail(context, len(continuation)) for context, continuation in pairs]
        return self._engine.loglikelihood(contexts, [pair[1] for pair in pairs], lora=self._lora)

    def _tail(self, context: Sequence[int], reserved: int) -> Sequence[int]:
        if reserved >= self._max_input_len:
            raise RequestError(
                f"{reserved} tokens to score or generate leave no room for a context under "
                f"max_model_len={self._engine.max_model_len}"
            )
        return context[reserved - self._max_input_len :]
