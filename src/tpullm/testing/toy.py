"""The simulator: the real engine on the toy executor, with a virtual clock."""

import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpullm.base.arguments import config_check
from tpullm.batch.media import EncoderInput, Layout, Span
from tpullm.batch.plan import StepPlan
from tpullm.config import DTYPE_OPTIONS, FILE_OPTIONS, CacheGroup, EngineConfig, Limits, ModelVocabulary
from tpullm.engine.changes import Observer, StepInputs
from tpullm.engine.engine import Engine
from tpullm.engine.model import LoadedModel
from tpullm.errors import ConfigError, RequestError
from tpullm.testing.toy_model import TOY_SHAPE, ToyExecutor, ToyTracer, ToyWeights
from tpullm.text.chat.templates import ChatTemplates
from tpullm.text.grammar.compiler import GrammarCompiler
from tpullm.text.tokenizers.tokenizer import Tokenizer
from tpullm.text.tokenizers.vocabulary import Vocabulary

_MODEL_OPTIONS = ("tokenizer", "language_model_only", "kernels", "max_lora_rank")
CHECKPOINT_OPTIONS = (*FILE_OPTIONS, *DTYPE_OPTIONS, *_MODEL_OPTIONS)
"""These decide what a real model computes."""
_DEVICE_OPTIONS = ("attention_backend", "devices", "tensor_parallel_size", "gpu_memory_utilization")
_UNUSABLE = (*CHECKPOINT_OPTIONS, *_DEVICE_OPTIONS)


def toy_engine(
    vocab_size: int = 256,
    step_time: Callable[[StepPlan], float] | None = None,
    *,
    eos_token_id: int | None = None,
    **engine_options: Any,
) -> Engine:
    """Build an Engine that needs no model and no JAX: token ids in, token ids out.

    Its clock starts at 0, and each step that runs something moves it on by `step_time(plan)`, or by 1.
    """
    config_check.integer("vocab_size", vocab_size, 2)
    if eos_token_id is not None:
        config_check.integer("eos_token_id", eos_token_id, 0, vocab_size - 1)
    if step_time is not None and (not callable(step_time) or engine_options.get("clock")):
        raise config_check.refuse("step_time", step_time, "a function of a plan, given without clock")
    clock = VirtualClock(step_time or (lambda plan: 1.0))
    model = ToyModel(vocab_size, eos_token_id, observers=(clock,))
    return Engine(model, **{**engine_options, "clock": engine_options.get("clock") or clock})


class VirtualClock(Observer):
    def __init__(self, step_time: Callable[[StepPlan], float]) -> None:
        self._step_time, self._began, self._now = step_time, 0.0, 0.0

    def __call__(self) -> float:
        return self._now

    def before_plan(self, replica: int) -> None:
        self._began = self._now

    def before_execute(self, inputs: StepInputs) -> None:
        """A step takes as long as its slowest replica."""
        seconds = config_check.number("what step_time returns", self._step_time(inputs.decision.plan), 0)
        self._now = max(self._now, self._began + seconds)


@dataclass(frozen=True)
class ToyModel:
    """A model for `Engine` that needs no checkpoint. It also serves as its own draft model."""

    vocab_size: int = 256
    eos_token_id: int | None = None
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    letters: bool = False
    """Give it a tokenizer in which token 0 is "a", 1 is "b" and so on, for stop strings and grammars."""
    image_token_id: int | None = None
    """Let it read images, of up to four pixels, in the places of this token."""
    weights: int = 0
    observers: tuple[Observer, ...] = ()
    snapshots: int | None = None
    """Give it a recurrent state, with this many slots besides the two of each sample that may run."""

    def load(self, config: EngineConfig) -> LoadedModel:
        first, *others = (self._replica(config) for _ in range(config.data_parallel_size))
        return replace(first, others=tuple(others))

    def _replica(self, config: EngineConfig) -> LoadedModel:
        for name in _UNUSABLE:
            value = getattr(config, name)
            if value != getattr(EngineConfig, name):
                raise ConfigError(f"the simulator has no model, so {name}={value!r} would do nothing")
        alphabet = string.ascii_letters[: self.vocab_size]
        images = None if self.image_token_id is None else ToyImages(self.image_token_id, alphabet)
        length, seqs = config.max_model_len or 16_384, config.max_num_seqs or 256
        budget, block_size = config.max_num_batched_tokens or 2048, config.block_size or 16
        limits = Limits(length, seqs, budget, block_size, 1, self.groups)
        sizes = [config.num_blocks or min(65_536, seqs * n) for n in limits.peak_blocks_by_pool(length)]
        limits = replace(
            limits.with_pools(sizes),
            max_loras=config.max_loras,
            num_states=0 if self.snapshots is None else 2 * seqs + self.snapshots,
            ranks_snapshots=self.snapshots is not None,
            # With images, tight enough to make rows wait and entries go.
            encoder_budget=max(block_size, ToyImages.max_tokens if images else budget),
            encoder_cache=2 * ToyImages.max_tokens,
        )
        eos_ids = () if self.eos_token_id is None else (self.eos_token_id,)
        vocabulary = ModelVocabulary(self.vocab_size, self.vocab_size, eos_ids)
        weights = ToyWeights(self.weights)
        executor = ToyExecutor(limits, vocabulary, weights, config.logprobs_mode == "processed_logprobs")
        model = LoadedModel(
            executor,
            limits,
            vocabulary,
            shape=TOY_SHAPE,
            images=images,
            weights=weights,
            site_tracer=ToyTracer(),
        )
        if config.speculation and config.speculation.method == "draft_model":
            if self.groups[0] != CacheGroup():
                raise ConfigError("a draft model needs a toy whose first cache group has no window")
            draft_limits = replace(limits, groups=self.groups[:1]).with_pools(sizes[:1])
            drafter = ToyExecutor(draft_limits, vocabulary, weights)
            model = replace(model, draft=replace(model, executor=drafter, limits=draft_limits))
        if self.letters and not config.skip_tokenizer_init:
            letters = {i: letter.encode() for i, letter in enumerate(alphabet)}
            tokenizer = spelling_tokenizer(letters, eos_ids)
            grammars = GrammarCompiler(tokenizer, self.vocab_size, eos_ids).compile if eos_ids else None
            model = replace(model, tokenizer=tokenizer, compile_grammar=grammars)
        return replace(model, observers=self.observers)


@dataclass(frozen=True)
class ToyImages:
    """A pixel is a token. As with M-RoPE, an image's tokens share a time and differ in row and column."""

    placeholder: int
    letters: str
    max_tokens = 4
    bidirectional = False

    def lay_out(self, prompt: str | tuple[int, ...], images: Sequence[object], max_length: int) -> Layout:
        if isinstance(prompt, str) and not images:
            return Layout(tuple(self.letters.index(c) for c in prompt if c in self.letters))
        if isinstance(prompt, str) or prompt.count(self.placeholder) != len(images):
            raise RequestError(f"the toy needs ids with {len(images)} placeholders, id {self.placeholder}")
        token_ids, spans, positions = list[int](), [], list[tuple[int, ...]]()
        pictures, time = iter(images), 0
        for token_id in prompt:
            grid = [(0, 0)]
            if token_id == self.placeholder:
                pixels = np.asarray(next(pictures), np.uint8)
                grid = list(np.ndindex(pixels.shape[:2]))
                spans.append(Span(len(token_ids), EncoderInput.of(pixels, len(grid))))
            token_ids += [token_id] * len(grid)
            positions += [(time, time + row, time + column) for row, column in grid]
            time += 1 + max(grid[-1])
        return Layout(tuple(token_ids), tuple(spans), np.array(positions, np.int32).T)


def spelling_tokenizer(spellings: Mapping[int, bytes], special_ids: Sequence[int]) -> Tokenizer:
    """Make a tokenizer of these tokens. It encodes a character at a time, and skips those that it lacks."""
    ids = {data: id_ for id_, data in spellings.items()}
    vocabulary = Vocabulary(
        ids={str(id_): id_ for id_ in [0, *spellings]},
        special_ids=frozenset(special_ids),
        named_tokens={},
        encode=lambda text, _: [ids[letter.encode()] for letter in text if letter.encode() in ids],
        piece_bytes=lambda piece: spellings.get(int(piece), b""),
        strips_first_space=False,
    )
    return Tokenizer(vocabulary, ChatTemplates({}))
