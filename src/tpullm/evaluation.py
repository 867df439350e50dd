"""An engine as a model for lm-evaluation-harness. It needs the `eval` extra."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from tpullm.arguments import config_check, request_check
from tpullm.engine import Engine
from tpullm.errors import ConfigError, RequestError, TpullmError
from tpullm.params import SamplingParams
from tpullm.scoring import Score, token_pair

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise TpullmError("this needs lm-evaluation-harness: install 'tpullm[eval]'") from error

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class HarnessModel(LM):
    """For `lm_eval.simple_evaluate`. As in the harness's own models, long contexts lose their start."""

    def __init__(self, engine: Engine, *, lora: str | None = None) -> None:
        super().__init__()
        if not isinstance(engine, Engine):
            raise config_check.refuse("engine", engine, "a tpullm.Engine")
        if engine.tokenizer is None:
            raise ConfigError("the harness's tasks are text, and this engine has no tokenizer")
        self._engine, self._tokenizer, self._lora = engine, engine.tokenizer, lora
        self._room = engine.max_model_len - 1

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        scores = self._scores([token_pair(self._engine._core.model, *request.args) for request in requests])
        return [(score.total, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        (start,), _ = token_pair(self._engine._core.model, [], [])
        texts = [
            list(get_rolling_token_windows(self._tokenizer.encode(request.args[0]), start, self._room - 1, 1))
            for request in requests
        ]
        scores = iter(self._scores([make_disjoint_window(window) for text in texts for window in text]))
        return [sum(next(scores).total for _ in text) for text in texts]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        prompts, all_params = [], []
        for context, settings in (request.args for request in requests):
            params = _sampling_params(settings)
            prompts.append(self._tail(self._tokenizer.encode(context), (params.max_tokens or 1) - 1))
            all_params.append(params)
        samples = [
            output.outputs[0] for output in self._engine.generate(prompts, all_params, lora=self._lora)
        ]
        if failure := next((sample.error for sample in samples if sample.error), None):
            raise RequestError(f"generating failed: {failure}")
        return [sample.text for sample in samples]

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

    def _scores(self, pairs: Sequence[tuple[Sequence[int], ...]]) -> list[Score]:
        contexts = [self._tail(context, len(continuation)) for context, continuation in pairs]
        return self._engine.loglikelihood(contexts, [pair[1] for pair in pairs], lora=self._lora)

    def _tail(self, context: Sequence[int], reserved: int) -> Sequence[int]:
        if reserved >= self._room:
            raise RequestError(
                f"{reserved} tokens to score or generate leave no room for a context under "
                f"max_model_len={self._engine.max_model_len}"
            )
        return context[reserved - self._room :]


def _sampling_params(settings: Mapping[str, Any]) -> SamplingParams:
    given = normalize_gen_kwargs(dict(settings))
    request_check.names("generation_kwargs", given, ["until", "max_gen_toks", "do_sample", *_SAMPLING], {})
    sampling = {"temperature": 0, **{name: given[name] for name in _SAMPLING if name in given}}
    return SamplingParams(
        max_tokens=given["max_gen_toks"], stop=list(filter(None, given["until"])), **sampling
    )
