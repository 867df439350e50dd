"""The host's side of captures and edits: a model's sites, what a pass does at each, and which draws fail."""

from collections.abc import Callable, Mapping
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from tpullm.batch.inputs import Batch
from tpullm.batch.ragged import padded
from tpullm.batch.sites import RESID_POST, TracedFunction, depth_of, layer_and_kind, site_name
from tpullm.executor.function_runner import FunctionRunner, Rows, is_sound
from tpullm.executor.functions import trace_edit, trace_transform
from tpullm.executor.programs import overlap
from tpullm.layers.decoder import Decoder
from tpullm.layers.sites import site_shapes

SiteValues = Mapping[str, Shaped[np.ndarray, "tokens ..."]]


class ModelHooks:
    """A model's sites, and the tracing of functions for them."""

    def __init__(self, model: Decoder, max_length: int) -> None:
        self._hollow = jax.tree.map(lambda leaf: 0, model)  # which keeps no weights alive
        self._vocab_size, self._max_length = model.vocab_size, max_length

    @cached_property
    def sites(self) -> Mapping[str, tuple[int, ...]]:
        return site_shapes(self._hollow)

    def edit(self, site: str, function: Callable) -> TracedFunction:
        return trace_edit(
            f"its edit of {layer_and_kind(site)[1]}", function, self.sites[site], self._max_length
        )

    def transform(self, function: Callable) -> TracedFunction:
        return trace_transform(function, self._vocab_size)


class PassHooks:
    """The edits and captures of one pass, over the tokens of a batch in `piece`, padded to `size`."""

    def __init__(
        self, batch: Batch, piece: range, size: int, num_layers: int, runner: FunctionRunner
    ) -> None:
        own, depths = slice(piece.start, piece.stop), _token_depths(batch, num_layers)
        self._runner, self._count, self._size = runner, len(piece), size
        self._first, self._positions = piece.start, padded(batch.positions[own], size)
        self.depth = int(depths.max())
        """How many layers must run."""
        self.unread = padded(_token_depths(batch, 0)[own] > 0, size)
        """The tokens of rows that want no logits. Their later layers may have no KV."""
        self.failures: dict[int, str] = {}
        """Why an edit failed, by token of the batch."""
        self._edits: dict[str, list[tuple[slice, TracedFunction]]] = {}
        for tokens, site, function in batch.edits:
            rows = overlap(tokens, piece)
            if function.error:
                self.failures[tokens.start] = function.error
            elif rows.start < rows.stop and depth_of([site], num_layers) <= depths[tokens.start]:
                self._edits.setdefault(site, []).append((rows, function))
        # The stream is also read where each row ends, since logits show only the draws' faults.
        last = [site_name(depth - 1, RESID_POST) for depth in np.unique(depths).tolist()]
        self._captured: dict[str, Array | None] = dict.fromkeys(
            [*batch.captures, *tapped_sites(batch), *last]
        )

    def edits(self, site: str) -> bool:
        return site in self._edits

    def captures(self, site: str) -> bool:
        return site in self._captured

    def edited_tokens(self, site: str) -> Bool[np.ndarray, "tokens"]:
        edited = np.zeros(self._size, bool)
        for rows, _ in self._edits[site]:
            edited[rows] = True
        return edited

    def edited(self, site: str, x: Rows) -> Rows:
        if site not in self._edits:
            return x
        name = f"its edit of {site}"
        x, failures = self._runner.apply(
            name, self._edits[site], x, self._positions, masks=_holds_logits(site)
        )
        for row, message in failures.items():
            self.failures.setdefault(self._first + row, message)
        return x

    def capture(self, site: str, x: Array) -> None:
        if site in self._captured:
            self._captured[site] = x

    def at(self, site: str, x: Rows) -> Rows:
        """Edit a value, and then capture it."""
        x = self.edited(site, x)
        self.capture(site, x)
        return x

    def fetched(self) -> SiteValues:
        """Bring the captured values to the host."""
        values = {site: np.asarray(x)[: self._count] for site, x in self._captured.items() if x is not None}
        # A drafter taps its layers even in a pass that stops before them, and drafts nothing from that.
        blank = np.zeros_like(values[site_name(self.depth - 1, RESID_POST)])
        return {site: blank for site in self._captured if site.endswith(RESID_POST)} | values


def needs_hooks(batch: Batch) -> bool:
    return bool(batch.captures or batch.edits or batch.depths)


def tapped_sites(batch: Batch) -> list[str]:
    return [site_name(layer, RESID_POST) for layer in batch.taps]


def failed_draws(
    batch: Batch, values: SiteValues, failures: Mapping[int, str], num_layers: int
) -> dict[int, str]:
    """Fail a row's draws from the first token whose edit failed, or whose `values` are not finite."""
    depths, by_token = _token_depths(batch, num_layers), dict(failures)
    for site in sorted(values, key=lambda site: depth_of([site], num_layers)):
        spoilt = ~is_sound(values[site], _holds_logits(site)) & (depths >= depth_of([site], num_layers))
        for token in np.flatnonzero(spoilt).tolist():
            by_token.setdefault(token, f"the model's hidden states hold NaN or an infinity at {site}")
    row_starts, errors = batch.groups[0].query_starts, dict[int, str]()
    for token, message in by_token.items():
        row_end = row_starts[row_starts.searchsorted(token, side="right")]
        for draw in range(*batch.logits_indices.searchsorted([token, row_end])):
            errors.setdefault(draw, message)
    return errors


def _holds_logits(site: str) -> bool:
    return site.endswith("router_logits")


def _token_depths(batch: Batch, with_logits: int) -> Int[np.ndarray, "tokens"]:
    """Say how many layers each token needs. A token of a row that wants logits gets `with_logits`."""
    layout = batch.groups[0]
    depths = [depth or with_logits for depth in batch.depths or [0] * layout.num_rows]
    return np.repeat(depths, np.diff(layout.query_starts))
