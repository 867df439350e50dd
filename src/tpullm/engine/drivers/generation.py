"""Runs requests to their end, for `generate`, `chat` and `stream`.

Each call's requests belong to a generator, and the core discards them once that has ended. So there is no
clean-up for Ctrl-C to cut short, or for the garbage collector to run in mid-step. The outputs of other
requests that a call happened to advance wait for the next `step()`. A call adds its requests in one turn, and
then asks for one step at a time with `Core.share_step`, so the requests of several threads share batches.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import repeat

from tpullm.base.arguments import request_check as check
from tpullm.base.progress import progress
from tpullm.engine.core import Core
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, Finish, RequestMetrics, RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.request import Request, RequestSpec


def check_requests(
    inputs: Sequence[object],
    params: object,
    lora: object,
    on_error: str,
    spec: Callable[[object, object, object], RequestSpec],
) -> list[RequestSpec | RequestOutput]:
    """A spec for each input, or the output that says why it was refused. Nothing has started yet."""
    check.choice("on_error", on_error, ["raise", "return"])
    all_params = _one_each("sampling_params", params, SamplingParams, len(inputs))
    adapters = _one_each("lora", lora, str, len(inputs))
    each = zip(inputs, all_params, adapters, strict=True)
    return [_checked(index, given, on_error, spec, len(inputs) > 1) for index, given in enumerate(each)]


def check_lazily(
    inputs: Iterable[object],
    params: object,
    lora: object,
    on_error: str,
    spec: Callable[[object, object, object], RequestSpec],
) -> Iterator[RequestSpec | RequestOutput]:
    """The same for iterables of any length, which are read as the specs are."""
    check.choice("on_error", on_error, ["raise", "return"])
    all_params, adapters = _repeated("sampling_params", params, SamplingParams), _repeated("lora", lora, str)
    each = zip(inputs, all_params, adapters, strict=False)
    return (_checked(index, given, on_error, spec, True) for index, given in enumerate(each))


def _checked(
    index: int, given: tuple[object, ...], on_error: str, spec: Callable[..., RequestSpec], numbered: bool
) -> RequestSpec | RequestOutput:
    try:
        return spec(*given)
    except RequestError as error:
        if on_error == "return":
            return _refusal(index, given[0], error)
        if numbered:
            raise RequestError(f"prompt {index}: {error}") from error
        raise


def _repeated(name: str, value: object, kind: type) -> Iterator[object]:
    if value is None or isinstance(value, kind):
        return repeat(value)
    if not isinstance(value, Iterable) or isinstance(value, (str, Mapping)):
        raise check.refuse(name, value, f"a {kind.__name__}, or an iterable with one for each prompt")

    def then_refuse(items: Iterable[object]) -> Iterator[object]:
        yield from items
        raise RequestError(f"there are more prompts than {name}; give one, or one each")

    return then_refuse(value)


def _one_each(name: str, value: object, kind: type, count: int) -> Sequence[object]:
    if value is None or isinstance(value, kind):
        return [value] * count
    each = check.items(name, value, f"a {kind.__name__}, or a list with one for each prompt")
    if len(each) != count:
        raise RequestError(f"there are {count} prompts and {len(each)} {name}; give one, or one each")
    return each


def run_to_end(
    core: Core, specs: Sequence[RequestSpec | RequestOutput], use_tqdm: bool
) -> list[RequestOutput]:
    requests: list[Request] = []
    outputs = list(core.turns.owning(_outputs(core, specs, requests, use_tqdm), requests))
    core.call("generate", core.catch_up)
    return outputs


def stream_text(core: Core, spec: RequestSpec) -> Iterator[str]:
    requests: list[Request] = []
    yield from core.turns.owning(_pieces(core, spec, requests), requests)
    core.call("stream", core.catch_up)


def add_all(core: Core, name: str, specs: Sequence[RequestSpec], owned: list[Request]) -> None:
    """Queue a request for each spec, with no other thread's step in between, and append it to `owned`."""

    def add() -> None:
        core.ready()
        for spec in specs:
            owned.append(request := core.new_request(spec))
            core.add(request)

    core.call(name, add)


def _outputs(
    core: Core, specs: Sequence[RequestSpec | RequestOutput], requests: list[Request], use_tqdm: bool
) -> Generator[RequestOutput, None, None]:
    add_all(core, "generate", [spec for spec in specs if isinstance(spec, RequestSpec)], requests)
    _drain(core, requests, use_tqdm)
    outputs = iter(core.call("generate", lambda: [request.output() for request in requests]))
    for spec in specs:
        yield next(outputs) if isinstance(spec, RequestSpec) else spec


def _pieces(core: Core, spec: RequestSpec, requests: list[Request]) -> Generator[str, None, None]:
    add_all(core, "stream", [spec], requests)
    (request,), sent = requests, 0
    while True:
        output = core.call("stream", request.samples[0].output)
        if len(output.text) > sent:
            piece, sent = output.text[sent:], len(output.text)
            yield piece
        elif output.finish_reason is None:
            core.share_step("stream", [request])
        elif output.error:
            raise RequestError(f"the request failed: {output.error}")
        else:
            return


def _drain(core: Core, requests: Sequence[Request], use_tqdm: bool) -> None:
    pending = {request.id: request for request in requests}
    made_before = core.tally.totals["num_generated_tokens"]
    with progress("Generating", len(requests), "request", show=use_tqdm) as bar:
        for oldest in requests:
            while oldest.id in pending:
                # Another thread's step, or an abort, may have ended it.
                rows = () if oldest.finished else core.share_step("generate", [oldest])
                ids = [oldest.id, *(row.request_id for row in rows)]
                ended = [pending.pop(id_) for id_ in ids if id_ in pending and pending[id_].finished]
                if use_tqdm:
                    made = core.tally.totals["num_generated_tokens"] - made_before
                    bar.set_postfix_str(f"{made} tokens", refresh=False)
                    bar.update(len(ended))


def _refusal(index: int, prompt: object, error: RequestError) -> RequestOutput:
    completion = CompletionOutput(0, ((), 0), ((), 0), None, Finish("error", error=str(error)))
    text = prompt if isinstance(prompt, str) else None
    return RequestOutput(f"refused-{index}", text, (), None, [completion], True, 0, RequestMetrics(0.0))
