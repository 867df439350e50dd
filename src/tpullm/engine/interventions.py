"""Checks what a request wants of a model's activations."""

from collections.abc import Sequence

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
from tpullm.engine.model import LoadedModel
from tpullm.errors import RequestError
from tpullm.params import SamplingParams
from tpullm.sched.captures import NO_HOOKS, RequestHooks
from tpullm.text.prompts import ParsedPrompt


def request_hooks(model: LoadedModel, params: SamplingParams, prompt: ParsedPrompt) -> RequestHooks:
    """Raises RequestError for a wrong name. A function that raises ends its request, and not this call."""
    if not (
        params.capture
        or params.edit
        or params.hidden_states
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
    captured, keys = matching("capture", params.capture or (), offered), one_each(params.edit or (), offered)
    _check_paged([*captured, *keys], prompt)

    traced: dict[tuple[str, object], TracedFunction] = {}
    for site, key in keys.items():  # a function that serves many layers is traced once for each shape
        if params.edit and (key, hooks.sites[site]) not in traced:
            traced[key, hooks.sites[site]] = hooks.edit(site, params.edit[key])
    layers = range(num_layers) if params.hidden_states == "all" else params.hidden_states or ()
    tapped = [site_name(int(layer), RESID_POST) for layer in layers]
    harvests = params.max_tokens == 0 and params.prompt_logprobs is None and not params.record_choices
    return RequestHooks(
        tuple(captured),
        tuple(tapped),
        tuple(routed) if params.record_choices else (),
        prompt.captured_from if captured or tapped else prompt.num_routed,
        {site: traced[key, hooks.sites[site]] for site, key in sorted(keys.items())},
        hooks.transform(params.logits_transform) if params.logits_transform else None,
        depth_of([*captured, *tapped], num_layers) if harvests and (captured or tapped) else 0,
    )


def _check_paged(sites: Sequence[str], prompt: ParsedPrompt) -> None:
    if patterns := [site for site in sites if layer_and_kind(site)[1] == PATTERN]:
        raise RequestError(
            f"{patterns[0]} cannot be had while generating, since a paged kernel never holds it; "
            "use engine.model.apply"
        )
    spans = prompt.layout.spans
    if EMBED in sites and spans and not spans[0].input.is_picture:
        raise RequestError(f"prompt_embeds takes the place of {EMBED!r}; use 'layers.0.resid_pre'")
