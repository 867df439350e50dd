"""Checks what a request wants of a model's activations."""

from collections.abc import Callable, Mapping, Sequence

from tpullm.batch.sites import (
    EMBED,
    EXPERTS,
    PATTERN,
    RESID_POST,
    TracedFunction,
    depth_of,
    layer_and_kind,
    matching,
    one_each,
    site_name,
)
from tpullm.engine.model import LoadedModel, SiteTracer
from tpullm.errors import RequestError
from tpullm.params import SamplingParams
from tpullm.sched.captures import NO_HOOKS, RequestInterventions, SiteEdit
from tpullm.text.prompts import ParsedPrompt


def request_interventions(
    model: LoadedModel, params: SamplingParams, prompt: ParsedPrompt
) -> RequestInterventions:
    """Resolve a request's captures and edits, `hidden_states` and `steering` among them.

    Raises RequestError for a wrong name. A function that raises ends its request, and not this call.
    """
    if not (
        params.capture
        or params.edit
        or params.hidden_states
        or params.steering
        or params.logits_transform
        or params.record_choices
        or params.entropy
    ):
        return NO_HOOKS
    hooks, num_layers = model.hooks, model.shape.num_layers
    if hooks is None:
        raise RequestError("this engine runs no model, so it has no activations")
    if model.fixed_programs and (params.capture or params.edit):
        raise RequestError(
            "capture and edit cannot be used with deterministic=True on these kernels, since they would "
            "change how other requests are rounded; use the native kernels, or hidden_states and steering"
        )
    routed = [site for site in hooks.sites if site.endswith(EXPERTS)]
    offered = dict.fromkeys(site for site in hooks.sites if not site.endswith(EXPERTS))
    captured = matching("capture", params.capture or (), offered)
    functions = params.edit or {}
    patterns = one_each(functions, offered)
    _check_paged([*captured, *patterns], prompt)

    layers = range(num_layers) if params.hidden_states == "all" else params.hidden_states or ()
    hidden_state_sites = [site_name(int(layer), RESID_POST) for layer in layers]
    all_captured = [*captured, *hidden_state_sites]
    harvests = params.max_tokens == 0 and params.prompt_logprobs is None and not params.record_choices
    depth = depth_of(all_captured, num_layers) if harvests and all_captured else 0

    edits = [
        SiteEdit(site_name(layer, RESID_POST), TracedFunction.steering(vector))
        for layer, vector in (params.steering or {}).items()
    ]
    edits += _traced(hooks, functions, patterns)
    if depth:  # what lies past its last layer cannot fail it
        edits = [edit for edit in edits if edit.function.error or depth_of([edit.site], num_layers) <= depth]
    return RequestInterventions(
        captured=tuple(captured),
        hidden_state_sites=tuple(hidden_state_sites),
        routed=tuple(routed) if params.record_choices else (),
        first=prompt.captured_from if all_captured else prompt.num_routed,
        edits=tuple(edits),
        transform=hooks.transform(params.logits_transform) if params.logits_transform else None,
        depth=depth,
    )


def _traced(
    hooks: SiteTracer, functions: Mapping[str, Callable], patterns: Mapping[str, str]
) -> list[SiteEdit]:
    """Trace each site's function. One that serves many layers is traced once for each shape."""
    traced: dict[tuple[str, tuple[int, ...]], TracedFunction] = {}
    for site, pattern in patterns.items():
        if (pattern, hooks.sites[site]) not in traced:
            traced[pattern, hooks.sites[site]] = hooks.edit(site, functions[pattern])
    return [SiteEdit(site, traced[pattern, hooks.sites[site]]) for site, pattern in sorted(patterns.items())]


def _check_paged(sites: Sequence[str], prompt: ParsedPrompt) -> None:
    if patterns := [site for site in sites if layer_and_kind(site)[1] == PATTERN]:
        raise RequestError(
            f"{patterns[0]} cannot be had while generating, since a paged kernel never holds it; "
            "use engine.model.apply"
        )
    spans = prompt.layout.spans
    if EMBED in sites and spans and not spans[0].input.is_picture:
        raise RequestError(f"prompt_embeds takes the place of {EMBED!r}; use 'layers.0.resid_pre'")
