"""Runs a stream of requests of any length, and holds only those that the engine has room for."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import TypeVar

from tpullm.core.step import Core
from tpullm.outputs import RequestOutput
from tpullm.samples.request import Request, RequestSpec

Key = TypeVar("Key")


def as_completed(
    core: Core, specs: Iterable[tuple[Key, RequestSpec | RequestOutput]]
) -> Iterator[tuple[Key, RequestOutput]]:
    """An output in place of a spec is a refusal, which is passed on."""
    owned: list[Request] = []
    yield from core.turns.owning(_outputs(core, iter(specs), owned), owned)
    core.call("as_completed", core.catch_up)


def _outputs(
    core: Core, specs: Iterator[tuple[Key, RequestSpec | RequestOutput]], owned: list[Request]
) -> Generator[tuple[Key, RequestOutput], None, None]:
    keys: dict[Request, Key] = {}
    # As many may wait as run, so that a step in which all end leaves the next one full.
    room = 2 * core.model.limits.max_num_seqs * len(core.replicas)

    def add(key: Key, spec: RequestSpec) -> None:
        owned.append(request := core.ready().new_request(spec))
        keys[request] = key
        core.add(request)

    def take_ended() -> list[tuple[Key, RequestOutput]]:
        """Another thread's step, or an abort, may have ended some."""
        core.ready()
        if not (ended := [request for request in owned if request.finished]):
            core.advance()
            ended = [request for request in owned if request.finished]
        outputs = [(keys.pop(request), request.output()) for request in ended]
        core.discard(ended)
        owned[:] = keys
        return outputs

    while True:
        held = sum(not sample.finish for request in owned for sample in request.samples)
        while held < room and (item := next(specs, None)):
            key, spec = item
            if isinstance(spec, RequestOutput):
                yield key, spec
            else:
                core.call("as_completed", partial(add, key, spec))
                held += spec.params.n
        if not owned:
            return
        yield from core.call("as_completed", take_ended)
