"""The host's side of captures and edits: a model's sites, what a pass does at each, and which rows fail."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np
from jaxtyping import Array, Shaped

from tpullm.batch.inputs import Batch
from tpullm.batch.ragged import padded
from tpullm.batch.sites import RESID_POST, TracedFunction, depth_of, layer_and_kind, site_name
from tpullm.executor.device_inputs import Piece, overlap
from tpullm.executor.function_runner import FunctionRunner, Rows, is_sound
from tpullm.executor.functions import trace_edit, trace_transform
from tpullm.layers.context import SiteHooks
from tpullm.layers.decoder import Decoder
from tpullm.layers.sites import site_shapes


class FunctionTracer:
    """Lists a model's sites, and traces users' functions for them. The model needs no weights."""

    def __init__(self, model: Decoder, max_length: int) -> None:
        self._model, self._max_length = model, max_length

    @cached_property
    def sites(self) -> Mapping[str, tuple[int, ...]]:
        return site_shapes(self._model)

    def edit(self, site: str, function: Callable) -> TracedFunction:
        _, kind = layer_and_kind(site)
        return trace_edit(f"its edit of {kind}", function, self.sites[site], self._max_length)

    def transform(self, function: Callable) -> TracedFunction:
        return trace_transform(function, self._model.vocab_size)


class StepInterventions:
    """Carries out a batch's captures and edits, over all the passes of its step."""

    def __init__(self, batch: Batch, num_layers: int, runner: FunctionRunner, kept: tuple[str, ...]) -> None:
        """The sites in `kept` are captured too, and stay on the device."""
        self._batch, self._num_layers, self._runner, self._kept = batch, num_layers, runner, kept
        self._depths = [depth or num_layers for depth in batch.interventions.depths] or [num_layers]
        self._values: dict[str, list[np.ndarray]] = {}
        if batch.interventions:
            # The stream is also read where each row ends, since logits show only their own tokens' faults.
            last_sites = [site_name(depth - 1, RESID_POST) for depth in set(self._depths)]
            self._values = {site: [] for site in (*batch.interventions.captures, *last_sites)}
        self._failures: dict[int, str] = {}
        """Why an edit failed, by token of the batch."""

    def hooks(self, piece: Piece) -> SiteHooks:
        start, functions = piece.tokens.start, dict[str, list[tuple[slice, TracedFunction]]]()
        for tokens, site, function in self._batch.interventions.edits:
            rows = overlap(tokens, range(start, start + piece.size))
            if function.error:
                self._failures[tokens.start] = function.error
            elif rows.start < rows.stop:
                functions.setdefault(site, []).append((rows, function))

        def edited(site: str, x: Rows) -> Rows:
            positions = padded(self._batch.positions[start : piece.tokens.stop], piece.size)
            name, masks = f"its edit of {site}", _holds_logits(site)
            x, failures = self._runner.apply(name, functions[site], x, positions, masks=masks)
            for row, message in failures.items():
                self._failures.setdefault(start + row, message)
            return x

        edits = {site: partial(edited, site) for site in functions}
        return SiteHooks(edits, (*self._values, *self._kept), max(self._depths))

    def fetch(self, piece: Piece, captured: Mapping[str, Array]) -> list[Array]:
        """Bring what a pass captured to the host, and return the values that stay on the device."""
        # A drafter captures its layers even in a pass that stops before them, and drafts nothing from that.
        last = site_name(max(self._depths) - 1, RESID_POST)
        for site, parts in self._values.items():
            parts.append(np.asarray(captured[site if site in captured else last])[: len(piece.tokens)])
        return [captured[site if site in captured else last] for site in self._kept]

    def results(self) -> tuple[dict[str, Shaped[np.ndarray, "tokens ..."]], dict[int, str]]:
        """Return the captured values, and a message for each logits row that fails."""
        values = {site: np.concatenate(parts) for site, parts in self._values.items()}
        captured = {site: values[site] for site in self._batch.interventions.captures}
        return captured, self._errors(values) if values else {}

    def _errors(self, values: Mapping[str, Shaped[np.ndarray, "tokens ..."]]) -> dict[int, str]:
        """Fail a row from the first token whose edit failed, or whose values are not finite."""
        row_starts, failures = self._batch.groups[0].query_starts, dict(self._failures)
        token_depths = np.broadcast_to(self._depths, len(row_starts) - 1).repeat(np.diff(row_starts))
        site_depths = {site: depth_of([site], self._num_layers) for site in values}
        for site in sorted(values, key=site_depths.__getitem__):
            spoilt = ~is_sound(values[site], _holds_logits(site)) & (token_depths >= site_depths[site])
            for token in np.flatnonzero(spoilt).tolist():
                failures.setdefault(token, f"the model's hidden states hold NaN or an infinity at {site}")
        errors: dict[int, str] = {}
        for token, message in failures.items():
            row_end = row_starts[row_starts.searchsorted(token, side="right")]
            for logits_row in range(*self._batch.logits_indices.searchsorted([token, row_end])):
                errors.setdefault(logits_row, message)
        return errors


def _holds_logits(site: str) -> bool:
    return site.endswith("router_logits")
