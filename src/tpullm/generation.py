"""Runs requests to their end, for `generate`, `chat` and `stream`.

However such a call ends, it leaves none of its own requests behind, and the outputs of other requests
that it happened to advance wait for the next `step()`.
"""

from collections.abc import Callable, Iterator, Sequence

from tpullm.arguments import request_check as check
from tpullm.core import Core
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, Finish, RequestMetrics, RequestOutput
from tpullm.params import SamplingParams
from tpullm.progress import progress
from tpullm.request import Order, Request, Sample


def place_orders(
    inputs: Sequence[object],
    params: object,
    lora: object,
    on_error: str,
    order: Callable[[object, object, object], Order],
) -> list[Order | RequestOutput]:
    """An order for each input, or the output that says why it was refused. Nothing has started yet."""
    check.choice("on_error", on_error, ["raise", "return"])
    all_params = _one_each("sampling_params", params, SamplingParams, len(inputs))
    adapters = _one_each("lora", lora, str, len(inputs))
    orders: list[Order | RequestOutput] = []
    for index, (item, own_params, adapter) in enumerate(zip(inputs, all_params, adapters, strict=True)):
        try:
            orders.append(order(item, own_params, adapter))
        except RequestError as error:
            if on_error == "return":
                orders.append(_refusal(index, item, error))
            elif len(inputs) > 1:
                raise RequestError(f"prompt {index}: {error}") from error
            else:
                raise
    return orders


def _one_each(name: str, value: object, kind: type, count: int) -> Sequence[object]:
    if value is None or isinstance(value, kind):
        return [value] * count
    each = check.items(name, value, f"a {kind.__name__}, or a list with one for each prompt")
    if len(each) != count:
        raise RequestError(f"there are {count} prompts and {len(each)} {name}; give one, or one each")
    return each


# The `try` blocks hold no loops: in some versions of CPython, an interrupt at a loop's jump escapes them.


def run_to_end(core: Core, orders: Sequence[Order | RequestOutput], use_tqdm: bool) -> list[RequestOutput]:
    requests: list[Request] = []
    try:
        outputs = _run(core, orders, requests, use_tqdm)
        core.discard(requests)
    except BaseException:
        core.discard(requests)
        raise
    return outputs


def stream_text(open_core: Callable[[], Core], order: Order) -> Iterator[str]:
    """The caller may use the engine between pieces, so the core is asked for anew each time."""
    core = open_core()
    request = core.new_request(order)
    try:
        core.add(request)
        yield from _pieces(open_core, request.samples[0])
        core.discard([request])
    except BaseException:
        core.discard([request])
        raise


def _run(
    core: Core, orders: Sequence[Order | RequestOutput], requests: list[Request], use_tqdm: bool
) -> list[RequestOutput]:
    for order in orders:
        if isinstance(order, Order):
            requests.append(core.new_request(order))
            core.add(requests[-1])
    _drain(core, requests, use_tqdm)
    done = iter(requests)
    return [next(done).output() if isinstance(order, Order) else order for order in orders]


def _pieces(open_core: Callable[[], Core], sample: Sample) -> Iterator[str]:
    sent = 0
    while True:
        text = sample.output().text
        if len(text) > sent:
            piece, sent = text[sent:], len(text)
            yield piece
        elif sample.finish is None:
            open_core().advance()
        elif sample.finish.error:
            raise RequestError(f"the request failed: {sample.finish.error}")
        else:
            return


def _drain(core: Core, requests: Sequence[Request], use_tqdm: bool) -> None:
    pending = {request.id: request for request in requests}
    made_before = core.tally.totals["num_generated_tokens"]
    with progress("Generating", len(requests), "request", show=use_tqdm) as bar:
        while pending:
            rows = core.advance().rows
            ids = [row.request_id for row in rows] if rows else list(pending)
            ended = [pending.pop(id_) for id_ in ids if id_ in pending and pending[id_].finished]
            if use_tqdm:
                bar.set_postfix_str(
                    f"{core.tally.totals['num_generated_tokens'] - made_before} tokens", refresh=False
                )
                bar.update(len(ended))


def _refusal(index: int, prompt: object, error: RequestError) -> RequestOutput:
    completion = CompletionOutput(0, ((), 0), ((), 0), None, Finish("error", error=str(error)))
    text = prompt if isinstance(prompt, str) else None
    return RequestOutput(f"refused-{index}", text, (), None, [completion], True, 0, RequestMetrics(0.0))
