"""Pairs each prompt of a call such as `generate` with its parameters and its adapter, and checks them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat

from tpullm.base.arguments import request_check as check
from tpullm.errors import RequestError
from tpullm.outputs import CompletionOutput, Finish, RequestMetrics, RequestOutput
from tpullm.params import SamplingParams
from tpullm.sched.request import RequestSpec

MakeSpec = Callable[[object, object, object], RequestSpec]
"""Checks a prompt, its parameters and the name of its adapter."""
SpecOrRefusal = RequestSpec | RequestOutput
"""With `on_error="return"`, a prompt that is refused gets an output that says why."""


def check_requests(
    prompts: Sequence[object], params: object, lora: object, on_error: str, make_spec: MakeSpec
) -> list[SpecOrRefusal]:
    """Check all the prompts before any of them starts."""
    params = _listed("sampling_params", params, SamplingParams, len(prompts))
    lora = _listed("lora", lora, str, len(prompts))
    return list(check_lazily(prompts, params, lora, on_error, make_spec, numbered=len(prompts) > 1))


def check_lazily(
    prompts: Iterable[object],
    params: object,
    lora: object,
    on_error: str,
    make_spec: MakeSpec,
    numbered: bool = True,
) -> Iterator[SpecOrRefusal]:
    """Check each prompt only when its spec is asked for, so that the iterables may be of any length."""
    check.choice("on_error", on_error, ["raise", "return"])
    all_params, adapters = _repeated("sampling_params", params, SamplingParams), _repeated("lora", lora, str)

    def specs() -> Iterator[SpecOrRefusal]:
        for index, (prompt, *settings) in enumerate(zip(prompts, all_params, adapters, strict=False)):
            try:
                yield make_spec(prompt, *settings)
            except RequestError as error:
                if on_error == "return":
                    yield _refusal(index, prompt, error)
                elif numbered:
                    raise RequestError(f"prompt {index}: {error}") from error
                else:
                    raise

    return specs()


def _listed(name: str, value: object, kind: type, count: int) -> object:
    if value is None or isinstance(value, kind):
        return value
    values = check.items(name, value, f"a {kind.__name__}, or a list with one for each prompt")
    if len(values) != count:
        raise RequestError(f"there are {count} prompts and {len(values)} {name}; give one, or one each")
    return values


def _repeated(name: str, value: object, kind: type) -> Iterator[object]:
    if value is None or isinstance(value, kind):
        return repeat(value)
    if not isinstance(value, Iterable) or isinstance(value, (str, Mapping)):
        raise check.refuse(name, value, f"a {kind.__name__}, or an iterable with one for each prompt")

    def then_refuse(values: Iterable[object]) -> Iterator[object]:
        yield from values
        raise RequestError(f"there are more prompts than {name}; give one, or one each")

    return then_refuse(value)


def _refusal(index: int, prompt: object, error: RequestError) -> RequestOutput:
    completion = CompletionOutput(0, ((), 0), ((), 0), None, Finish("error", error=str(error)))
    text = prompt if isinstance(prompt, str) else None
    return RequestOutput(f"refused-{index}", text, (), None, [completion], True, 0, RequestMetrics(0.0))
