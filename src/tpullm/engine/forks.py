"""What a fork takes from its parent, and when there can be none."""

from dataclasses import replace

from tpullm.base.arguments import request_check as check
from tpullm.batch.media import Layout
from tpullm.engine.core import Core
from tpullm.engine.validation import RequestValidator
from tpullm.errors import RequestError
from tpullm.params import SamplingParams
from tpullm.sched.request import RequestSpec, Sample
from tpullm.text.prompts import ParsedPrompt
from tpullm.text.replies import Turn

_NOT_INHERITED = {"n": 1, "seed": None, "prompt_logprobs": None, "hidden_states": None, "capture": None}


def fork(
    core: Core, validator: RequestValidator, request_id: object, sample_index: object, params: object
) -> str:
    """Queue a fork and return its id, or raise RequestError having changed nothing."""
    parent = _parent(core, request_id, sample_index)
    if params is None:
        params = _inherited(parent)
    spec = _spec(validator, parent, params)
    request = core.new_request(spec, None, parent.request.priority, None, parent.request.metadata)
    request.forked_from = parent.request.id, parent.index
    first = request.samples[0]
    if first.kv_identity(0, 0) != parent.kv_identity(0, 0):
        raise RequestError(
            "a fork reads its parent's KV, so it must change activations as its parent does; "
            "give it the same steering and edit, or use add_request"
        )
    if min(first.first_logits_position, first.captures.end) < first.num_tokens - 1:
        raise RequestError(
            "a fork does not compute its prompt again, so it cannot have prompt_logprobs, hidden_states, "
            "capture, or the experts of record_choices; use add_request"
        )
    core.add(request, parent)
    return request.id


def _inherited(parent: Sample) -> SamplingParams:
    params = replace(parent.request.spec.params, **_NOT_INHERITED)  # type: ignore[arg-type]
    if method := params.kv_compression:  # it runs where it did for the parent, whose prompt is shorter
        params = replace(params, kv_compression=replace(method, start=method.start or len(parent.prompt_ids)))
    return params


def _parent(core: Core, request_id: object, sample_index: object) -> Sample:
    if not isinstance(request_id, str) or request_id not in core.ledger.live:
        raise check.refuse("request_id", request_id, "the id of a request that has not ended")
    samples = core.ledger.live[request_id].samples
    parent = samples[check.integer("sample_index", sample_index, 0, len(samples) - 1)]
    name = f"sample {parent.index} of request {request_id!r}"
    if parent.finish:
        raise RequestError(f"{name} has ended, so it cannot be forked; give its tokens to add_request")
    scheduler = core.schedulers[parent.request.replica]
    if (parent.dropped or not scheduler.caching) and not scheduler.limits.copies_blocks:
        raise RequestError(
            "a fork without enable_prefix_caching, or after drop_blocks, copies a block, and this "
            "attention_backend's cache has no axis of blocks"
        )
    return parent


def _spec(validator: RequestValidator, parent: Sample, params: object) -> RequestSpec:
    old = parent.request.spec
    layout = Layout(parent.tokens(0, parent.num_tokens), old.spans, old.positions)
    spec = validator.spec(ParsedPrompt(layout, None, old.cache_salt, turn=_turn(parent, params)), params)
    return replace(spec, adapter=old.adapter)


def _turn(parent: Sample, params: object) -> Turn | None:
    """Continue the parent's reply, as for a turn that was cut off. Other structured outputs begin anew."""
    if parent.rules.reply is None:
        return None
    turn = parent.rules.reply.turn
    form = params.structured_outputs if isinstance(params, SamplingParams) else None
    if form != parent.rules.params.structured_outputs:
        turn = replace(turn, calls_alone=False)
        if form is not None:
            return replace(turn, start=None, continued="", is_new=turn.is_new and not parent.output_ids)
    return turn if turn.start is not None else replace(turn, start=len(parent.prompt_ids))
