"""An engine as a model for lm-evaluation-harness. It needs the `eval` extra.

`python -m tpullm.evaluation` is the `lm_eval` command, for releases of the harness that find no plugins.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tpullm.base.arguments import config_check, request_check
from tpullm.base.extras import needing_extra
from tpullm.engine.drivers.scoring import Score, encode_context, token_pair
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError, RequestError
from tpullm.params import SamplingParams
from tpullm.sched.rules import Text
from tpullm.text.tokenizers.detokenizer import Detokenizer

with needing_extra("eval", "tpullm.evaluation"):
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

_ADJUSTMENTS = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids"),
    *("bad_words", "min_tokens", "stop_token_ids", "ignore_eos"),
)
"""The sampling keys that would change a greedy answer, and that a beam search does not have."""
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "skip_special_tokens", *_ADJUSTMENTS)
_BEAMS = ("num_beams", "length_penalty")
_OWN_ARGUMENTS = ("think_end_token", "chat_template_kwargs", "max_gen_toks")
_SPELLINGS = {
    "chat_template_args": "chat_template_kwargs",
    "max_length": "max_model_len",
    "max_batch_size": "max_num_seqs",
}
"""The `model_args` of the harness's vLLM back end that have another name here."""


@dataclass(frozen=True)
class _Generation:
    prompt: Sequence[int]
    params: SamplingParams
    until: list[str]
    num_beams: int
    length_penalty: float


@register_model("tpullm")
class HarnessModel(LM):
    """The model for `lm_eval.simple_evaluate`. As in the harness's own, long contexts lose their start."""

    @config_check.keywords({"chat_template_args": "use chat_template_kwargs"})
    def __init__(
        self,
        engine: Engine,
        *,
        lora: str | None = None,
        think_end_token: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
        max_gen_toks: int = 256,
    ) -> None:
        super().__init__()
        if not isinstance(engine, Engine):
            raise config_check.refuse("engine", engine, "a tpullm.Engine")
        if engine.tokenizer is None:
            raise ConfigError("the harness's tasks are text, and this engine has no tokenizer")
        self._engine, self._tokenizer, self._lora = engine, engine.tokenizer, lora
        self._max_input_len = engine.max_model_len - 1
        self._max_gen_toks = config_check.integer("max_gen_toks", max_gen_toks, 1)
        self._think_end_token = config_check.optional_text("think_end_token", think_end_token)
        self._variables = _template_variables(chat_template_kwargs)
        if self._variables.get("enable_thinking") and not think_end_token:
            raise ConfigError(
                "enable_thinking needs a think_end_token such as '</think>', or the reasoning would be scored"
            )

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict | None = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict | None = None) -> Self:
        """Build an engine from the harness's `model_args`, as its vLLM back end does."""
        given = {name: value for name, value in (additional_config or {}).items() if value is not None}
        options = _respelt(given | arg_dict)
        if "pretrained" not in options:
            raise ConfigError("model_args needs pretrained=, with a hub id or a folder")
        # The engine makes its own batches. The harness adds trust_remote_code for the sake of datasets.
        for name in ("batch_size", "trust_remote_code"):
            options.pop(name, None)
        _require_device(options.pop("device", None))
        own = {name: options.pop(name) for name in _OWN_ARGUMENTS if name in options}
        if (thinks := options.pop("enable_thinking", None)) is not None:
            variables = _template_variables(own.get("chat_template_kwargs"))
            own["chat_template_kwargs"] = variables | {"enable_thinking": thinks}
        if adapter := options.pop("lora_local_path", None):
            options.setdefault("max_loras", 1)
        engine = Engine(options.pop("pretrained"), **options)
        if adapter:
            engine.add_lora(str(adapter), adapter)
        return cls(engine, lora=str(adapter) if adapter else None, **own)

    def get_model_info(self) -> dict[str, object]:
        """The harness adds these to the `config` of its results."""
        config = self._engine.config
        return {
            "model_name": config.model,
            "model_dtype": config.dtype,
            "model_quantization": config.quantization,
            "model_revision": config.revision or ("main" if config.commit else None),
            "model_sha": config.commit,
            "model_weight_version": self._engine.core.resume.weight_version,
            "model_lora": self._lora,
        }

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        if self._variables.get("enable_thinking"):
            raise RequestError("enable_thinking is for generation: a likelihood leaves no room to reason")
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
        answers = []
        for generation in generations:
            text = next(texts) if generation.num_beams == 1 else self._best_beam(generation)
            answers.append(postprocess_generated_text(text, generation.until, self._think_end_token))
        return answers

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, object]], add_generation_prompt: bool = True
    ) -> str:
        return self._tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._variables,
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The harness records this source in its results."""
        if isinstance(chat_template, str):
            raise ConfigError(f"apply_chat_template={chat_template!r} names a template; only True works here")
        return self._tokenizer.templates.choose(None, has_tools=False) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of rendered prompts by this."""
        sample = [{"role": "user", "content": "?"}]
        return f"tpullm-{zlib.crc32(self.apply_chat_template(sample).encode()):08x}"

    def _generation(self, context: str, settings: Mapping[str, Any]) -> _Generation:
        options = normalize_gen_kwargs(dict(settings), self._max_gen_toks)
        if options.pop("spaces_between_special_tokens", False):
            raise RequestError("spaces_between_special_tokens must be False: no spaces are added")
        known = ["until", "max_gen_toks", "do_sample", *_SAMPLING, *_BEAMS]
        request_check.names("generation_kwargs", options, known, {})
        # The end of reasoning may be a special token, and a stop string counts only after it.
        sampling: dict[str, Any] = {"temperature": 0, "skip_special_tokens": not self._think_end_token}
        sampling |= {name: options[name] for name in _SAMPLING if name in options}
        until = list(filter(None, options["until"]))
        stop = [] if self._think_end_token else until
        params = SamplingParams(max_tokens=options["max_gen_toks"], stop=stop, **sampling)
        num_beams = request_check.integer("num_beams", options.get("num_beams", 1), 1)
        if num_beams > 1:
            self._check_beams(num_beams, params)
        prompt = self._tail(encode_context(self._tokenizer, context), options["max_gen_toks"] - 1)
        return _Generation(prompt, params, until, num_beams, options.get("length_penalty", 1.0))

    def _check_beams(self, num_beams: int, params: SamplingParams) -> None:
        plain = SamplingParams()
        obstacles: dict[str, object] = {"sampling": params.temperature, "lora": self._lora}
        obstacles |= {name: getattr(params, name) != getattr(plain, name) for name in _ADJUSTMENTS}
        if obstacle := next(filter(obstacles.get, obstacles), None):
            raise RequestError(f"num_beams={num_beams} cannot go with {obstacle}")

    def _best_beam(self, generation: _Generation) -> str:
        """Search one prompt at a time, so that its beams keep their blocks in the prefix cache."""
        ((best, *_),) = self._engine.beam_search(
            [generation.prompt],
            beam_width=generation.num_beams,
            max_tokens=generation.params.max_tokens or 1,
            length_penalty=generation.length_penalty,
        )
        decoder = Detokenizer(self._tokenizer, generation.prompt, generation.params.skip_special_tokens)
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


def _template_variables(variables: object) -> dict[str, Any]:
    if not isinstance(variables, Mapping | None):
        raise config_check.refuse("chat_template_kwargs", variables, "a dict; write model_args as JSON")
    return dict(variables or {})


def _respelt(arguments: Mapping[str, Any]) -> dict[str, Any]:
    for theirs, ours in _SPELLINGS.items():
        if theirs in arguments and ours in arguments:
            raise ConfigError(f"{theirs} is another name for {ours}; give only one of them")
    return {_SPELLINGS.get(name, name): value for name, value in arguments.items()}


def _require_device(device: object) -> None:
    """Refuse a device that JAX would not choose. The command passes "cuda:0" if it was told of none."""
    if device in (None, "cuda:0"):
        return
    import jax

    if str(device).replace("cuda", "gpu") != (platform := jax.default_backend()):
        raise ConfigError(
            f"device={device!r} was asked for, and JAX runs on its {platform}; leave it out, and choose "
            "with JAX_PLATFORMS or CUDA_VISIBLE_DEVICES"
        )


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
