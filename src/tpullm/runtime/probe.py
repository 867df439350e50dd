"""What one pass adds to the residual stream, and reads from it, between its layers."""

from collections import defaultdict

import numpy as np
from jaxtyping import Float32, Int

from tpullm.executor import Batch

Rows = Float32[np.ndarray, "tokens hidden"]


class Probe:
    """For the tokens of `batch` in `piece`, padded to `size`.

    A layer's output is steered, then tapped, and then given its level of the encoder's features.
    """

    def __init__(self, batch: Batch, piece: range, size: int, hidden_size: int) -> None:
        def blank() -> Rows:
            return np.zeros((size, hidden_size), np.float32)

        self.taps, self.tapped = batch.taps, list[Rows]()
        self.embedded = np.zeros(size, bool)
        self.steering: dict[int, Rows] = defaultdict(blank)
        self.features: dict[int, Rows] = defaultdict(blank)
        """By the layer that they follow. The embeddings are at -1."""
        for tokens, layer, vector in batch.steering:
            self.steering[layer][_overlap(tokens, piece)] += vector
        for insert in batch.inserts:
            here = _overlap(insert.tokens, piece)
            self.embedded[here] = True
            for layer, rows in enumerate(batch.features_of(insert), -1):
                self.features[layer][here] = rows[_overlap(piece, insert.tokens)]

    def added_after(self, layer: int, tokens: Int[np.ndarray, "n"]) -> Float32[np.ndarray, "n hidden"] | None:
        parts = [rows[layer][tokens] for rows in (self.steering, self.features) if layer in rows]
        return np.sum(parts, axis=0) if parts else None


def needs_probe(batch: Batch) -> bool:
    return bool(batch.inserts or batch.steering or batch.taps)


def _overlap(tokens: range, within: range) -> slice:
    """Counted from the start of `within`."""
    start, stop = (min(max(at - within.start, 0), len(within)) for at in (tokens.start, tokens.stop))
    return slice(start, stop)
