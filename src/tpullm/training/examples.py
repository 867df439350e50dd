"""One text to train on, and the ways to make it from a rollout or from messages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tpullm.base.arguments import request_check as check
from tpullm.batch.media import Layout, Span
from tpullm.batch.sampling import Choices
from tpullm.engine.engine import Engine
from tpullm.errors import RequestError
from tpullm.outputs import RequestOutput
from tpullm.text.assistant_mask import supervised
from tpullm.text.chat.messages import Messages
from tpullm.text.conversation import Conversation

_LARGEST_ID = 2**31 - 1


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Example:
    """Arrays of one length, in which entry i is about token i. They are copied, and cannot be changed."""

    token_ids: np.ndarray
    weights: np.ndarray
    """What each token's loss is multiplied by. A token of weight 0 is only read, and so is the first."""
    logprobs: np.ndarray | None
    """Each token's logprob when it was sampled."""
    advantages: np.ndarray | None
    _: KW_ONLY
    choices: Choices | None
    """What the sampler recorded with `record_choices=True`."""
    layout: Layout | None
    """The tokens as the engine laid them out, if some of them are pictures."""

    def __init__(
        self,
        token_ids: ArrayLike,
        weights: ArrayLike,
        logprobs: ArrayLike | None = None,
        advantages: ArrayLike | None = None,
        *,
        choices: Choices | None = None,
        layout: Layout | None = None,
    ) -> None:
        ids = check.token_ids("token_ids", token_ids, _LARGEST_ID)
        if not ids:
            raise RequestError("an example needs at least one token")
        arrays = {"token_ids": np.array(ids, np.int32), "weights": check.floats("weights", weights, "tokens")}
        for name, values in (("logprobs", logprobs), ("advantages", advantages)):
            if values is not None:
                arrays[name] = check.floats(name, values, "tokens")
        for name, array in arrays.items():
            if len(array) != len(ids):
                raise RequestError(
                    f"an example has {len(ids)} token_ids and {len(array)} {name}; they must agree"
                )
            array.flags.writeable = False
        if choices is not None and not (isinstance(choices, Choices) and choices.num_tokens == len(ids)):
            raise check.refuse("choices", choices, f"those of a rollout of {len(ids)} tokens with its prompt")
        if layout is not None and not (isinstance(layout, Layout) and layout.token_ids == ids):
            raise RequestError("an example with pictures must keep the token_ids that it was made with")
        vars(self).update({"logprobs": None, "advantages": None, **arrays}, choices=choices, layout=layout)
        if any(self.weights[span.start : span.end].any() for span in self.spans):
            raise RequestError("a picture's tokens are never sampled, so their weights must be 0")

    @classmethod
    def from_output(cls, output: RequestOutput, advantage: float = 1.0, sample_index: int = 0) -> Self:
        """Return a prompt and one of its samples, whose tokens have weight 1."""
        if not isinstance(output, RequestOutput):
            raise check.refuse("output", output, "a RequestOutput, as generate and chat return")
        sample = output.outputs[check.integer("sample_index", sample_index, 0, len(output.outputs) - 1)]
        if sample.error:
            raise RequestError(f"the sample failed: {sample.error}")
        prompt, ids = output.prompt_layout, sample.token_ids
        unsampled, logprobs = [0.0] * len(prompt.token_ids), None
        if sample.logprobs is not None:
            entries = zip(ids, sample.logprobs, strict=True)
            logprobs = unsampled + [entry[id_].logprob for id_, entry in entries]
        layout = Layout.joined([prompt, Layout(tuple(ids))])
        return cls._of(layout, unsampled + [1] * len(ids), logprobs, advantage, sample.choices)

    @classmethod
    def from_conversation(cls, talk: Conversation, advantage: float = 1.0) -> Self:
        """Return a conversation's tokens, of which those that were sampled have weight 1."""
        if not isinstance(talk, Conversation):
            raise check.refuse("talk", talk, "a Conversation, from engine.conversation")
        logprobs = None if any(map(math.isnan, talk.logprobs)) else talk.logprobs
        return cls._of(talk.layout, talk.loss_mask, logprobs, advantage, talk.choices)

    @classmethod
    def from_messages(
        cls,
        engine: Engine,
        messages: Messages,
        tools: Sequence[Any] | None = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> Self:
        """Return a chat as the template writes it, in which the assistant's tokens have weight 1."""
        if not isinstance(engine, Engine):
            raise check.refuse("engine", engine, "an Engine")
        chat = engine.validator.chats.chat(tools, "auto", chat_template, chat_template_kwargs)
        layout, is_assistants = supervised(chat, messages)
        return cls(layout.token_ids, is_assistants, layout=layout if layout.spans else None)

    @classmethod
    def _of(
        cls,
        layout: Layout,
        sampled: ArrayLike,
        logprobs: ArrayLike | None,
        advantage: float,
        choices: Choices | None,
    ) -> Self:
        if np.ndim(advantage) == 0:  # a JAX array's entry is an array too
            advantage = np.asarray(advantage).item()
        advantages = np.multiply(sampled, check.number("advantage", advantage))
        pictures = layout if layout.spans else None
        return cls(layout.token_ids, sampled, logprobs, advantages, choices=choices, layout=pictures)

    @property
    def spans(self) -> tuple[Span, ...]:
        return self.layout.spans if self.layout else ()

    def __repr__(self) -> str:
        return f"<Example of {len(self.token_ids)} tokens, {np.count_nonzero(self.weights)} of them weighted>"
