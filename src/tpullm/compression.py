"""Methods of KV compression. Each says which tokens a layer's KV heads keep.

The five here keep what the presses of NVIDIA's kvpress keep.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jaxtyping import Float, Float32, Int, Int32
from numpy.lib.stride_tricks import sliding_window_view

from tpullm.base.arguments import request_check

Indices = Int[np.ndarray, "kv_heads budget"]


@dataclass(frozen=True)
class LayerKV:
    """What one layer holds of one sample, in the order of the text. The last token is the latest."""

    layer: int
    keys: Float32[np.ndarray, "kv_heads tokens head_dim"]
    """As attention reads them, after RoPE."""
    values: Float32[np.ndarray, "kv_heads tokens head_dim"]
    positions: Int32[np.ndarray, "kv_heads tokens"]
    """Each token's position in the text. They differ between heads after a compression."""
    attention: Float32[np.ndarray, "kv_heads group queries tokens"] | None = None
    """The softmax of each of the last `num_queries` queries over these tokens, for each query head."""
    attention_sums: Float32[np.ndarray, "kv_heads group tokens"] | None = None
    """With `sums_attention`, all the attention that each token has had from each query head."""


@dataclass(frozen=True, kw_only=True)
class KVCompression(ABC):
    """A method of compression. A subclass defines `keep`, and is a frozen dataclass if it adds fields."""

    budget: int
    """How many tokens each layer and KV head keeps."""
    start: int | None = None
    """It first runs when this many tokens have been computed. None means the end of the prompt."""
    every: int | None = None
    """It runs again after each so many more tokens. None means once."""

    sums_attention: ClassVar[bool] = False
    """Set it to be given `LayerKV.attention_sums`."""

    def __post_init__(self) -> None:
        self._check_integer("budget", 1)
        for name in ("start", "every"):
            if getattr(self, name) is not None:
                self._check_integer(name, 1)

    @property
    def num_queries(self) -> int:
        """How many of the latest queries `LayerKV.attention` has. Override it to be given any."""
        return 0

    @abstractmethod
    def keep(self, kv: LayerKV) -> Indices:
        """Return the indices of the tokens that each head keeps, in any order. `kv` has over `budget`."""

    def best(self, scores: Float[np.ndarray, "kv_heads tokens"], latest: int = 0) -> Indices:
        """Choose the `latest` tokens, and the highest scores among the rest. A later token wins a tie."""
        ranked = scores.astype(np.float64)
        ranked[:, ranked.shape[1] - latest :] = np.inf
        return np.argsort(ranked, axis=1, kind="stable")[:, -self.budget :]

    def _check_integer(self, name: str, low: int, high: float = np.inf) -> None:
        value = request_check.integer(f"{type(self).__name__}'s {name}", getattr(self, name), low, high)
        object.__setattr__(self, name, value)


@dataclass(frozen=True, kw_only=True)
class StreamingLLM(KVCompression):
    """Keeps the first `sinks` tokens and the latest (Xiao et al., 2023). Positions are not renumbered."""

    sinks: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer("sinks", 0, self.budget)

    def keep(self, kv: LayerKV) -> Indices:
        return self.best(np.where(kv.positions < self.sinks, np.inf, kv.positions))


@dataclass(frozen=True, kw_only=True)
class SnapKV(KVCompression):
    """Keeps the last `window` tokens, and the stretches that they attend to most (Li et al., 2024)."""

    window: int = 64
    kernel_size: int = 5
    """A token's score is the mean over this many neighbours."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_integer("window", 1, self.budget)
        self._check_integer("kernel_size", 1)
        if self.kernel_size % 2 == 0:
            raise request_check.refuse("SnapKV's kernel_size", self.kernel_size, "odd")

    @property
    def num_queries(self) -> int:
        return self.window

    def keep(self, kv: LayerKV) -> Indices:
        assert kv.attention is not None
        scores, reach = kv.attention.mean(axis=(1, 2)), self.kernel_size // 2
        scores[:, -self.window :] = 0  # the window must not lift its neighbours
        around = sliding_window_view(np.pad(scores, ((0, 0), (reach, reach))), self.kernel_size, axis=1)
        return self.best(around.mean(axis=2), latest=self.window)


@dataclass(frozen=True, kw_only=True)
class H2O(KVCompression):
    """Keeps the tokens that have had the most attention (Zhang et al., 2023).

    As in kvpress, a token's sum is divided by the number of queries that saw it, and no room is set aside
    for the latest tokens.
    """

    sums_attention = True

    def keep(self, kv: LayerKV) -> Indices:
        assert kv.attention_sums is not None
        times_seen = kv.positions[:, -1:] + 1 - kv.positions
        return self.best(kv.attention_sums.mean(axis=1) / times_seen)


@dataclass(frozen=True, kw_only=True)
class TOVA(KVCompression):
    """Keeps the latest token, and those that it attends to most over all heads (Oren et al., 2024)."""

    @property
    def num_queries(self) -> int:
        return 1

    def keep(self, kv: LayerKV) -> Indices:
        assert kv.attention is not None
        scores = kv.attention.mean(axis=(0, 1, 2))
        return self.best(np.broadcast_to(scores, kv.positions.shape), latest=1)


@dataclass(frozen=True, kw_only=True)
class KeyNorm(KVCompression):
    """Keeps the tokens with the shortest keys, which tend to draw attention (Devoto et al., 2024)."""

    def keep(self, kv: LayerKV) -> Indices:
        return self.best(-np.linalg.norm(kv.keys, axis=2))
