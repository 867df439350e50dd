"""What a request asks for."""

import json
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, field, fields
from functools import partial
from typing import Literal, Protocol, get_args, runtime_checkable

import numpy as np
from jaxtyping import Float

from tpullm.base import vllm_names
from tpullm.base.arguments import request_check as check
from tpullm.compression import KVCompression
from tpullm.errors import RequestError

MAX_SAMPLES = 16_384

_PENALTIES = {"presence_penalty", "frequency_penalty", "repetition_penalty"}
REWEIGHING = _PENALTIES | {"logit_bias", "logits_processors", "logits_transform", "steering", "edit"}
"""The fields that change the odds among the tokens that are permitted."""

LogitsProcessor = Callable[[list[int], Float[np.ndarray, "vocab"]], Float[np.ndarray, "vocab"]]
GrammarKind = Literal["json", "json_object", "regex", "choice", "grammar", "structural_tag"]


@runtime_checkable
class PydanticClass(Protocol):
    def model_json_schema(self) -> Mapping[str, object]: ...


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that an output must take. Set exactly one field."""

    json: Mapping[str, object] | str | PydanticClass | None = field(default=None, hash=False)
    """A JSON Schema, as a dict, as text or as a Pydantic class. It is kept as text."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """Lark or GBNF."""
    structural_tag: Mapping[str, object] | str | None = field(default=None, hash=False)
    """Text with constrained stretches, in either of vLLM's forms. It is kept as text."""

    def __post_init__(self) -> None:
        if self.json_object is not None:
            object.__setattr__(self, "json_object", check.flag("json_object", self.json_object) or None)
        chosen = [f.name for f in fields(self) if getattr(self, f.name) is not None]
        if len(chosen) != 1:
            names = ", ".join(f.name for f in fields(self))
            raise RequestError(f"{type(self).__name__} takes exactly one of {names}; got {chosen or 'none'}")
        if self.json is not None:
            object.__setattr__(self, "json", _schema_text(self.json))
        elif isinstance(self.structural_tag, Mapping):
            object.__setattr__(self, "structural_tag", _schema_text(self.structural_tag, "structural_tag"))
        elif self.choice is not None:
            choice = check.items("choice", self.choice, "a list of strings")
            if not choice or not all(isinstance(item, str) for item in choice):
                raise check.refuse("choice", self.choice, "a list of at least one string")
            object.__setattr__(self, "choice", choice)
        elif not self.json_object and not isinstance(getattr(self, chosen[0]), str):
            raise check.refuse(chosen[0], getattr(self, chosen[0]), "a string")

    @property
    def source(self) -> tuple[GrammarKind, str]:
        """The name of the field that is set, and its value as text."""
        kind = next(kind for kind in get_args(GrammarKind) if getattr(self, kind) is not None)
        if kind == "choice":
            return kind, json.dumps(self.choice)
        return kind, "" if kind == "json_object" else getattr(self, kind)


def _schema_text(schema: object, name: str = "json") -> str:
    if isinstance(schema, str):
        return schema
    if not isinstance(schema, (Mapping, PydanticClass)):
        raise check.refuse("json", schema, "a JSON Schema as a dict, a string or a Pydantic class")
    try:
        return json.dumps(dict(schema) if isinstance(schema, Mapping) else schema.model_json_schema())
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"{name} cannot be written as JSON: {error}") from error


@dataclass(frozen=True)
class Edit:
    """An edit that also reads earlier sites, as a transcoder does.

    `function` is `f(x, read)` or `f(x, read, positions)`, where `read` has the value of each site in `reads`.
    """

    function: Callable
    reads: str | Sequence[str]
    """Names of sites, as in `capture`."""

    def __post_init__(self) -> None:
        check.function("an Edit's function", self.function)
        object.__setattr__(self, "reads", check.texts("reads", self.reads))

    def __call__(self, *arguments: object) -> object:
        return self.function(*arguments)


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams:
    """How to choose tokens and when to stop. docs/reference.md describes each field.

    Logits pass through masks and bias, processors, penalties, the transform, temperature, min_p,
    top_k and top_p, in that order.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    logits_processors: Sequence[LogitsProcessor] | None = None
    hidden_states: Sequence[int] | Literal["all"] | None = None
    steering: Mapping[int, Sequence[float] | np.ndarray] | None = field(default=None, hash=False)
    capture: str | Sequence[str] | None = None
    edit: Mapping[str, Callable] | None = field(default=None, hash=False)
    logits_transform: Callable | None = None
    entropy: bool = False
    record_choices: bool = False
    kv_compression: KVCompression | None = None

    def __post_init__(self) -> None:
        for name, validate in _VALIDATORS.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                object.__setattr__(self, name, validate(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})")
        if self.allowed_token_ids == ():
            raise RequestError("allowed_token_ids is empty, so no token could be chosen; None allows all")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings are found in the text, so they need detokenize=True")
        if self.structured_outputs and self.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be used with structured_outputs: the grammar decides where the text ends"
            )
        if self.record_choices and (reweighing := self.changed().keys() & REWEIGHING):
            raise RequestError(
                f"record_choices keeps which tokens were permitted, and {min(reweighing)} also changes their "
                "odds, which a trainer could not repeat"
            )
        if self.record_choices and self.kv_compression:
            raise RequestError(
                "record_choices cannot be used with kv_compression, since a trainer attends to every token"
            )

    def changed(self) -> dict[str, object]:
        """Return the fields that differ from their defaults."""
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}

    def __repr__(self) -> str:
        shown = {n: reprlib.repr(v) if n == "steering" else repr(v) for n, v in self.changed().items()}
        return f"SamplingParams({', '.join(f'{name}={value}' for name, value in shown.items())})"


def _refuse_assignment(params: SamplingParams, name: str, value: object) -> None:
    raise FrozenInstanceError(f"SamplingParams cannot change; use dataclasses.replace(params, {name}=...)")


# vLLM's examples assign to fields, and a frozen dataclass cannot define this itself.
SamplingParams.__setattr__ = _refuse_assignment  # type: ignore[method-assign, assignment]

# An unknown field gets the right name, or advice.
SamplingParams.__init__ = check.keywords(vllm_names.SAMPLING)(SamplingParams.__init__)  # type: ignore[method-assign]
StructuredOutputsParams.__init__ = check.keywords({})(StructuredOutputsParams.__init__)  # type: ignore[method-assign]


def _bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise check.refuse(name, value, "a dict from token ids to numbers")
    biases = {}
    for key, bias in value.items():
        token_id = check.integer(f"a key of {name}", key, 0)
        is_ban = isinstance(bias, float) and bias == -math.inf
        biases[token_id] = -math.inf if is_ban else check.number(f"{name}[{key}]", bias)
    return biases


def _processors(name: str, value: object) -> tuple[LogitsProcessor, ...]:
    wanted = "a list of functions f(output_token_ids, logits)"
    processors = check.items(name, value, wanted)
    if not all(map(callable, processors)):
        raise check.refuse(name, value, wanted)
    return processors


def _layers(name: str, value: object) -> tuple[int, ...] | str:
    if isinstance(value, str) and value == "all":
        return value
    layers = check.items(name, value, 'a list of layers, counted from 0, or "all"')
    return tuple(sorted({check.integer(f"each of {name}", layer, 0) for layer in layers}))


def _steering(name: str, value: object) -> dict[int, tuple[float, ...]]:
    if not isinstance(value, Mapping):
        raise check.refuse(name, value, "a dict from layers to vectors")
    vectors = {
        check.integer(f"a layer of {name}", layer, 0): check.floats(f"{name}[{layer}]", vector, "hidden")
        for layer, vector in value.items()
    }
    return {layer: tuple(vectors[layer].tolist()) for layer in sorted(vectors)}


def _structured(name: str, value: object) -> StructuredOutputsParams:
    if not isinstance(value, StructuredOutputsParams):
        raise check.refuse(name, value, "a StructuredOutputsParams")
    return value


def _compression(name: str, value: object) -> KVCompression:
    if not isinstance(value, KVCompression):
        raise check.refuse(name, value, "a method such as tpullm.compression.SnapKV(budget=128)")
    return value


_VALIDATORS: dict[str, Callable[[str, object], object]] = {
    "n": partial(check.integer, low=1, high=MAX_SAMPLES),
    "temperature": partial(check.number, low=0),
    "top_p": partial(check.number, low=0, high=1, above=True),
    "top_k": partial(check.integer, low=-1),
    "min_p": partial(check.number, low=0, high=1),
    "seed": check.integer,
    "max_tokens": partial(check.integer, low=0),
    "min_tokens": partial(check.integer, low=0),
    "stop": check.texts,
    "stop_token_ids": check.token_ids,
    "ignore_eos": check.flag,
    "include_stop_str_in_output": check.flag,
    "presence_penalty": partial(check.number, low=-2, high=2),
    "frequency_penalty": partial(check.number, low=-2, high=2),
    "repetition_penalty": partial(check.number, low=1e-6, high=1e6),
    "logit_bias": _bias,
    "allowed_token_ids": check.token_ids,
    "bad_words": check.texts,
    "logprobs": partial(check.integer, low=0),
    "prompt_logprobs": partial(check.integer, low=0),
    "detokenize": check.flag,
    "skip_special_tokens": check.flag,
    "structured_outputs": _structured,
    "logits_processors": _processors,
    "hidden_states": _layers,
    "steering": _steering,
    "capture": check.texts,
    "edit": check.functions,
    "logits_transform": check.function,
    "entropy": check.flag,
    "record_choices": check.flag,
    "kv_compression": _compression,
}
_OPTIONAL = {"max_tokens"} | {f.name for f in fields(SamplingParams) if f.default is None}
