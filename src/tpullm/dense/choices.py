"""The recorded choices of a batch of rollouts, as arrays that a jitted loss can take."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from tpullm.base.arguments import request_check
from tpullm.batch.sampling import Choices, unpacked
from tpullm.dense.tokens import checked_segments, columns_of_texts
from tpullm.errors import RequestError

NOT_ROUTED = -1


def among(
    permitted: UInt32[Array, "rows words"] | None, logits: Float[Array, "rows vocab"]
) -> Float[Array, "rows vocab"]:
    """Rule out the tokens whose bits are not set."""
    if permitted is None:
        return logits
    flags = (permitted[:, :, None] >> np.arange(32, dtype=np.uint32) & 1).reshape(len(permitted), -1)
    flags = jnp.pad(
        flags, ((0, 0), (0, max(0, logits.shape[1] - flags.shape[1])))
    )  # a teacher's head may be larger
    return jnp.where(flags[:, : logits.shape[1]] == 1, logits, -jnp.inf)


class ChoiceArrays(NamedTuple):
    sets: UInt32[Array, "sets words"]
    """The distinct sets of permitted tokens, as bits. The first permits all."""
    permitted: Int[Array, "batch length"]
    """The set that each token was sampled from."""
    experts: Int[Array, "batch length layers k"] | None

    @classmethod
    def of(cls, rollouts: object, mask: object, vocab_size: int, routed: tuple[int, int]) -> "ChoiceArrays":
        """`routed` is how many layers have experts, and how many of those a token takes."""
        if not isinstance(segments := checked_segments(mask), np.ndarray):
            raise RequestError("model.choices reads its mask on the host; call it outside jax.jit")
        rollouts = request_check.items("rollouts", rollouts, "a list of completions or conversations")
        all_choices: list[Any] = [getattr(rollout, "choices", None) for rollout in rollouts]
        if not all(isinstance(choices, Choices) for choices in all_choices):
            raise RequestError("rollouts must be completions or conversations that had record_choices=True")
        numbers: dict[bytes, int] = {}
        permitted, num_words = np.zeros(segments.shape, np.int32), -(-vocab_size // 32)
        experts = np.full((*segments.shape, *routed), NOT_ROUTED, np.int16) if routed[0] else None
        texts = [(row, columns) for row, ids in enumerate(segments) for columns in columns_of_texts(ids)]
        if len(rollouts) != len(texts):
            raise RequestError(
                f"there are {len(rollouts)} rollouts, and mask has {len(texts)} texts in {len(segments)} rows"
            )
        for index, (choices, (row, columns)) in enumerate(zip(all_choices, texts, strict=True)):
            if len(columns) != choices.num_tokens:
                raise RequestError(
                    f"rollout {index} has {choices.num_tokens} tokens with its prompt, and its text in row "
                    f"{row} of the mask has {len(columns)}"
                )
            for position, packed in choices.permitted.items():
                permitted[row, columns[position]] = numbers.setdefault(packed, 1 + len(numbers))
            recorded = (0, 0) if choices.experts is None else choices.experts.shape[1:]
            if recorded != routed:
                raise RequestError(f"rollout {index} was routed by a model with other experts")
            if experts is not None and choices.experts is not None:
                experts[row, columns[choices.first_routed : choices.num_routed]] = choices.experts
        # A power of two, since each shape compiles the loss again.
        sets = np.full((1 << len(numbers).bit_length(), num_words), 0xFFFFFFFF, np.uint32)
        for packed, number in numbers.items():
            if len(bits := unpacked(packed)) != num_words:
                raise RequestError("a rollout was sampled by a model with another vocabulary")
            sets[number] = bits
        return cls(sets, permitted, experts)  # type: ignore[arg-type]
