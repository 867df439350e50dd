"""What a pass adds to the residual stream and reads from it: image features, steering and hidden states.

Which layers and tokens are meant is data, so no choice of them compiles anything.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tpullm.batch.inputs import Batch
from tpullm.batch.ragged import padded
from tpullm.executor.programs import grown, overlap
from tpullm.layers.context import Context
from tpullm.layers.decoder import Decoder, Residual, VisionDecoder

Tapped = Float[Array, "slots+1 tokens hidden"]
"""The last slot takes the layers that nobody asked for."""

_TAPS = 4
_VECTORS_PER_LAYER = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Probe:
    """`embeds`, `steering` and `features` index `rows`, whose first row is zeros."""

    rows: Float[Array, "rows hidden"]
    embeds: Int[Array, "tokens"]
    """What takes the place of a token's embedding, unless it is 0."""
    steering: Int[Array, "layers tokens"]
    features: Int[Array, "layers tokens"] | None
    """The encoder's deeper levels, if it has any."""
    slots: Int[Array, "layers"]
    """Where each layer's output goes in `Tapped`."""
    numbers: tuple[Int[Array, ""], ...]
    """Each layer's own. Were they constants, XLA would compile the hook anew for each layer."""
    num_slots: int = field(metadata={"static": True})

    @classmethod
    def of(cls, batch: Batch, piece: range, size: int, model: Decoder) -> "Probe":
        """For the tokens of `batch` in `piece`, padded to `size`."""
        num_layers = len(model.layers)
        levels = model.tower.num_levels if isinstance(model, VisionDecoder) else 1
        rows = [np.zeros(model.hidden_size, np.float32)]
        steering, features = (
            np.zeros((num_layers, size), np.int32),
            np.zeros((1 + num_layers, size), np.int32),
        )
        for tokens, layer, vector in batch.steering:
            steering[layer, overlap(tokens, piece)] = len(rows)
            rows.append(vector)
        for insert in batch.inserts:
            for level, own in enumerate(batch.features_of(insert)[:, overlap(piece, insert.tokens)]):
                features[level, overlap(insert.tokens, piece)] = range(len(rows), len(rows) + len(own))
                rows.extend(own)
        num_rows = grown(levels * size + _VECTORS_PER_LAYER * num_layers, len(rows))
        num_slots = min(grown(_TAPS, len(batch.taps)), num_layers)
        slots = np.full(num_layers, num_slots, np.int32)
        slots[list(batch.taps)] = range(len(batch.taps))
        table, deeper = padded(np.array(rows, np.float32), num_rows), features[1:] if levels > 1 else None
        numbers = tuple(np.arange(num_layers, dtype=np.int32))
        return cls(table, features[0], steering, deeper, slots, numbers, num_slots)  # type: ignore[arg-type]

    def nothing_tapped(self) -> Tapped:
        return jnp.zeros((self.num_slots + 1, len(self.embeds), self.rows.shape[1]), jnp.float32)

    def added(self, layer: int, tokens: Int[Array, "some"]) -> Float[Array, "some hidden"]:
        """All that is added to a layer's output at these tokens."""
        steering = self.rows[self.steering[layer, tokens]]
        return steering if self.features is None else steering + self.rows[self.features[layer, tokens]]


@dataclass
class ProbedContext(Context):
    """A layer's output is steered and tapped, and then given its level of the encoder's features."""

    probe: Probe
    layer: Int[Array, ""]
    tapped: Tapped

    def hook(self, site: str, x: Residual) -> Residual:
        if site != "resid_post":
            return x
        probe, layer = self.probe, self.layer
        x = x + probe.rows[probe.steering[layer]]
        self.tapped = jax.lax.dynamic_update_index_in_dim(self.tapped, x, probe.slots[layer], 0)
        return x if probe.features is None else x + probe.rows[probe.features[layer]]


def needs_probe(batch: Batch) -> bool:
    return bool(batch.inserts or batch.steering or batch.taps)
