"""Runs a stream of requests of any length, and holds only those that the engine has room for."""

from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from tpullm.engine.core import Core
from tpullm.engine.drivers.generation import add_all
from tpullm.outputs import RequestOutput
from tpullm.sched.request import Request, RequestSpec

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
    keys: list[Key] = []  # one for each of `owned`
    # As many may wait as run, so that a step in which all end leaves the next one full.
    room = 2 * core.model.limits.max_num_seqs * len(core.replicas)

    def take_ended() -> list[tuple[Key, RequestOutput]]:
        core.ready()
        running = dict(zip(owned, keys, strict=True))
        ended = [request for request in owned if request.finished]
        outputs = [(running.pop(request), request.output()) for request in ended]
        core.discard(ended)
        owned[:], keys[:] = running.keys(), running.values()
        return outputs

    while True:
        held = sum(not sample.finish for request in owned for sample in request.samples)
        arrivals = []
        while held < room and (item := next(specs, None)):
            key, spec = item
            if isinstance(spec, RequestOutput):
                yield key, spec
            else:
                keys.append(key)
                arrivals.append(spec)
                held += spec.params.n
        if arrivals:
            add_all(core, "as_completed", arrivals, owned)
        if not owned:
            return
        core.share_step("as_completed", owned)
        yield from core.call("as_completed", take_ended)
