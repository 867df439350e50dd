"""Fits a call's passes into the devices' memory."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import jax

from tpullm.dense.footprint import Footprint
from tpullm.dense.trainable import Trainable
from tpullm.errors import OutOfMemoryError
from tpullm.executor.memory import free_bytes
from tpullm.kernels.xla.recurrent import CHUNK
from tpullm.training.packing import Member, Pass, sizes, split
from tpullm.training.pieces import LOGITS_ROWS
from tpullm.training.weights import Tree, Weights

_USABLE = 0.75
"""The share of free memory that is counted on, since the rest of this file is estimates."""
_COPIES_OF_LOGITS, _COPIES_OF_GRADIENT = 6, 2


class Room(NamedTuple):
    """What a call needs on each device, in bytes."""

    trainable: Trainable
    fixed: int
    per_token: Footprint
    cost_of_branch: int
    """In tokens. A recurrent layer begins a chunk at each."""

    @classmethod
    def of(
        cls, trainable: Trainable, weights: Weights, teacher: Trainable | None, *, differentiates: bool
    ) -> "Room":
        fixed, per_token = (
            _COPIES_OF_LOGITS * 4 * LOGITS_ROWS * trainable.shapes.vocab_size,
            weights.stages.footprint,
        )
        if differentiates:
            fixed += _COPIES_OF_GRADIENT * bytes_on_a_device(weights.values)
        else:
            per_token = per_token._replace(kept=per_token.recomputed)
        is_recurrent = weights.stages.is_recurrent or (teacher and teacher.frozen_stages.is_recurrent)
        return cls(trainable, fixed, per_token, CHUNK if is_recurrent else 0)

    @property
    def usual_tokens(self) -> int:
        """A longer pass would use the device no better."""
        tuning, width = self.trainable.backend.tuning, self.trainable.shapes.hidden_size
        return max(2 * tuning.max_num_batched_tokens, tuning.least_training_stream // width)

    def is_short_for(self, members: Sequence[Member], most: float) -> bool:
        """Say whether the passes would differ if there were more memory."""
        passes = split(members, self.usual_tokens, most, self.cost_of_branch)
        largest = max((batch.size for batch in passes), default=0)
        return is_short(self.trainable, self.fixed + largest * self.per_token.kept)

    def passes(self, members: Sequence[Member], most: float) -> list[tuple[Pass, bool]]:
        """Return passes that fit in what is free now, each with whether it must recompute its activations."""
        free = free_bytes(self.trainable.mesh.local_devices)
        room = _USABLE * free - self.fixed
        most_kept, most_recomputed = (_largest_size(room / each) for each in self.per_token)
        passes = split(
            members, min(self.usual_tokens, most_kept), min(most, most_recomputed), self.cost_of_branch
        )
        largest = max((batch.size for batch in passes), default=0)
        if (needed := self.fixed + largest * self.per_token.recomputed) > free:
            raise OutOfMemoryError(
                f"a pass of {largest} tokens needs about {needed / 2**30:.1f} GiB on each device, and "
                f"{free / 2**30:.1f} GiB are free; use shorter examples, an adapter, or more devices"
            )
        return [(batch, batch.size * self.per_token.kept > room) for batch in passes]


def is_short(trainable: Trainable, needed: int) -> bool:
    return needed > _USABLE * free_bytes(trainable.mesh.local_devices)


def bytes_on_a_device(tree: Tree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _largest_size(num_tokens: float) -> int:
    return max(takewhile(lambda size: size <= num_tokens, sizes()), default=next(sizes()))
