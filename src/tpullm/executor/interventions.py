"""The host's side of captures and edits: a model's sites, what a pass does at each, and which rows fail."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
from jaxtyping import Shaped

from tpullm.batch.inputs import Batch
from tpullm.batch.ragged import padded
from tpullm.batch.sites import RESID_POST, TracedFunction, depth_of, layer_and_kind, site_name
from tpullm.executor.device_inputs import overlap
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

    def __init__(self, batch: Batch, num_layers: int, runner: FunctionRunner) -> None:
        self._batch, self._num_layers, self._runner = batch, num_layers, runner
        self._row_depths = [depth or num_layers for depth in batch.interventions.depths] or [num_layers]
        self.depth = max(self._row_depths)
        """How many layers must run."""
        # The stream is also read where each row ends, since logits show the faults of their own tokens alone.
        last_sites = [site_name(depth - 1, RESID_POST) for depth in set(self._row_depths)]
        self._values: dict[str, list[np.ndarray]] = {
            site: [] for site in (*batch.interventions.captures, *last_sites)
        }
        self._failures: dict[int, str] = {}
        """Why an edit failed, by token of the batch."""

    def hooks(self, piece: range, size: int, also_captured: Sequence[str]) -> SiteHooks:
        """Return the hooks of the pass over the tokens in `piece`, padded to `size`."""
        functions: dict[str, list[tuple[slice, TracedFunction]]] = {}
        for tokens, site, function in self._batch.interventions.edits:
            rows = overlap(tokens, range(piece.start, piece.start + size))
            if function.error:
                self._failures[tokens.start] = function.error
            elif rows.start < rows.stop:
                functions.setdefault(site, []).append((rows, function))
        positions = padded(self._batch.positions[piece.start : piece.stop], size)

        def edited(site: str, x: Rows) -> Rows:
            name, masks = f"its edit of {site}", _holds_logits(site)
            x, failures = self._runner.apply(name, functions[site], x, positions, masks=masks)
            for row, message in failures.items():
                self._failures.setdefault(piece.start + row, message)
            return x

        return SiteHooks({site: partial(edited, site) for site in functions}, {*self._values, *also_captured})

    def fetch(self, hooks: SiteHooks, piece: range) -> None:
        """Bring what a pass captured to the host."""
        # A drafter captures its layers even in a pass that stops before them, and drafts nothing from that.
        for site in hooks.captures:
            hooks.captured.setdefault(site, hooks.captured[site_name(self.depth - 1, RESID_POST)])
        for site, parts in self._values.items():
            parts.append(np.asarray(hooks.captured[site])[: len(piece)])

    def results(self) -> tuple[dict[str, Shaped[np.ndarray, "tokens ..."]], dict[int, str]]:
        """Return the captured values, and why each logits row fails that does."""
        values = {site: np.concatenate(parts) for site, parts in self._values.items()}
        return {site: values[site] for site in self._batch.interventions.captures}, self._errors(values)

    def _errors(self, values: Mapping[str, Shaped[np.ndarray, "tokens ..."]]) -> dict[int, str]:
        """Fail a row from the first token whose edit failed, or whose values are not finite."""
        row_starts, failures = self._batch.groups[0].query_starts, dict(self._failures)
        token_depths = np.broadcast_to(self._row_depths, len(row_starts) - 1).repeat(np.diff(row_starts))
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
