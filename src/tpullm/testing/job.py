"""A request of the harness, and the functions, pictures, adapters and weights that it names by a number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8

from tpullm.engine.engine import Engine
from tpullm.engine.routing import ReplicaView
from tpullm.params import SamplingParams
from tpullm.sched.eviction import BlockView
from tpullm.sched.state import EngineState, RequestView
from tpullm.weights.tensors import FLOATS

PLACEHOLDER = 2
"""In a prompt with images, this id marks their places, whichever id the model has for that."""
ADAPTER_RANK = 4
FULLEST_ADAPTER = 3


@dataclass(frozen=True)
class Processor:
    """A logits processor that reads the history, and raises once that is `fails_at` long."""

    fails_at: int | None = None

    def __call__(
        self, output_token_ids: list[int], logits: Float[np.ndarray, "vocab"]
    ) -> Float[np.ndarray, "vocab"]:
        if len(output_token_ids) == self.fails_at:
            raise ValueError("planned failure")
        logits[sum(output_token_ids) % len(logits)] += 2
        return logits


@dataclass(frozen=True)
class Ripple:
    """An edit or a logits transform. What it adds differs by feature and by position, so a mix-up shows."""

    amount: Any

    def __call__(self, x: Shaped[Any, "..."], positions: Int[Any, "..."]) -> Shaped[Any, "..."]:
        shape = x.shape[positions.ndim :]
        by_feature = np.cos(np.arange(math.prod(shape), dtype=np.float32)).reshape(shape)
        by_position = (1 + positions % 3).reshape(positions.shape + (1,) * len(shape))
        return x + self.amount * by_feature * by_position


@dataclass(frozen=True)
class DropOddBlocks:
    """A policy under which a token sees the block before its own, and of those before that the even ones."""

    def order(self, requests: Sequence[RequestView], state: EngineState) -> Sequence[RequestView]:
        return requests

    def victim(self, running: Sequence[RequestView], state: EngineState) -> RequestView:
        return running[-1]

    def drop_blocks(self, request: RequestView, state: EngineState) -> range:
        return self.hidden_from(request.num_computed_tokens // state.block_size)

    def grant(self, request: RequestView, state: EngineState, wanted: int) -> int:
        # Rows end wherever a block may be due to go, so the schedule does not change what a token sees.
        block = max(2, request.num_computed_tokens // state.block_size)
        return min(wanted, (block + 1) * state.block_size - request.num_computed_tokens)

    @staticmethod
    def hidden_from(block: int) -> range:
        """Return the blocks that the tokens of this block do not see."""
        return range(1, block - 1, 2)


@dataclass(frozen=True)
class Restless:
    """A policy for scheduling, eviction and routing that prefers whatever disturbs the engine most."""

    max_waiting: int = 2

    def order(self, requests: Sequence[RequestView], state: EngineState) -> Sequence[RequestView]:
        return sorted(requests, key=lambda request: (request.num_cached_tokens, -request.arrival))

    def victim(self, running: Sequence[RequestView], state: EngineState) -> RequestView:
        return running[0]

    def preempt(
        self, waiting: RequestView, running: Sequence[RequestView], state: EngineState
    ) -> Sequence[RequestView]:
        return running[: 1 + waiting.token_ids[-1] % 2]

    def rank(self, block: BlockView) -> float:
        return block.index - block.num_hits

    def route(self, request: RequestView, replicas: Sequence[ReplicaView]) -> int:
        return min(replicas, key=lambda replica: (replica.num_cached_tokens, -replica.num_running)).index


@dataclass(frozen=True)
class Job:
    """A request, in a form that is short to print."""

    token_ids: tuple[int, ...]
    params: SamplingParams
    images: tuple[tuple[int, int, int], ...] = ()
    """Each is a shade, a height and a width."""
    embedded: bool = False
    """The prompt is given as embeddings, made up from its ids."""
    lora: int | None = None
    continued: tuple[int, ...] = ()
    """A fork has these tokens after the prompt."""

    def submit(self, engine: Engine, **options: Any) -> str:
        prompt: Any = self._prompt(engine)
        if self.continued:  # these ids are never placeholders
            parsed = engine.validator.read(prompt)
            layout = replace(parsed.layout, token_ids=parsed.layout.token_ids + self.continued)
            prompt = replace(parsed, layout=layout)
        if self.lora:  # always under one name, so that only its contents tell it apart
            engine.add_lora("adapter", adapter(engine.model, self.lora))
        return engine.add_request(prompt, self.params, lora="adapter" if self.lora else None, **options)

    def _prompt(self, engine: Engine) -> dict[str, object]:
        if self.embedded:
            return {"prompt_embeds": np.sin(np.add.outer(self.token_ids, 3 * np.arange(engine.hidden_size)))}
        if not self.images:
            return {"prompt_token_ids": self.token_ids}
        processor = engine.core.model.images
        assert processor, "this model reads text only"
        token_ids = [processor.placeholder if id_ == PLACEHOLDER else id_ for id_ in self.token_ids]
        pictures = [_picture(*image) for image in self.images]
        return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": pictures}}


def _picture(shade: int, height: int, width: int) -> UInt8[np.ndarray, "height width 3"]:
    ramp = np.arange(height * width * 3).reshape(height, width, 3)
    return ((100 * shade + 37 * ramp) % 256).astype(np.uint8)


@lru_cache(maxsize=16)
def adapter(model: Any, number: int) -> Any:
    """Make the adapter with this number, for `engine.model`. A toy's is the number itself.

    The first is on every projection. The second has a lower rank and is on half of them, so it must clear
    the rest of a slot that it takes over. The fullest is on the embedding and the head too.
    """
    if model is None:
        return number
    shapes = model.init_lora(ADAPTER_RANK // 2 if number == 2 else ADAPTER_RANK)
    if number == FULLEST_ADAPTER:
        shapes |= model.init_lora(ADAPTER_RANK, targets=["embed_tokens", "lm_head"])
    rng, labels = np.random.default_rng(number), sorted(shapes)[:: 2 if number == 2 else 1]
    return {
        label: {name: rng.normal(0, 0.2, like.shape).astype("f4") for name, like in shapes[label].items()}
        for label in labels
    }


def changed_weights(params: Any, number: int) -> Any:
    """Make the weights with this number, of which 0 is `params`. A toy's weights are one integer.

    A new value depends on the old one alone, so engines that lay their weights out differently get one model.
    """
    if isinstance(params, dict):
        return {name: changed_weights(value, number) for name, value in params.items()}
    if isinstance(params, int):
        return params + number
    if not number or params.dtype.name not in FLOATS:  # quantized values keep, scales change
        return params
    values = np.asarray(params, np.float32)
    return values * (1 + 0.3 * np.sin(7 * number * values))
