"""The captures and edits of a dense pass."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from jaxtyping import Array, Float32, Int

from tpullm.batch.sites import PATTERN
from tpullm.executor.functions import called
from tpullm.layers.sites import Local, Part, View, hooked, sites_of


@dataclass(frozen=True)
class Wanted:
    """Of one layer or end, by kind of site. Without edits, all layers share its program."""

    captures: tuple[str, ...] = ()
    edits: Mapping[str, Callable] = field(default_factory=dict, hash=False)
    prefix: str = field(default="", compare=False)
    """Of its sites' names."""

    @classmethod
    def of(cls, captures: Collection[str], edits: Mapping[str, Callable], start: str) -> "Wanted":
        """Those of the sites whose names start so."""
        prefix = start[: start.rfind(".") + 1]
        return cls(
            tuple(site.removeprefix(prefix) for site in captures if site.startswith(start)),
            {site.removeprefix(prefix): edit for site, edit in edits.items() if site.startswith(start)},
            prefix,
        )

    def __bool__(self) -> bool:
        return bool(self.captures or self.edits)


class Watch:
    """The hook of one layer or end. It is made inside whatever traces that part, which returns `captured`."""

    def __init__(self, wanted: Wanted, positions: Int[Array, "batch length"]) -> None:
        self._wanted, self._positions = wanted, positions
        self.kinds = {*wanted.captures, *wanted.edits}
        self.captured: dict[str, Float32[Array, "batch ..."]] = {}

    def on(self, part: Part, hidden_size: int) -> Part:
        return hooked(part, sites_of(part, hidden_size), self.kinds, self)

    def __call__(self, kind: str, view: View, x: Local) -> Local:
        if kind not in self.kinds:
            return x
        name, (batch, length) = self._wanted.prefix + kind, self._positions.shape
        if kind == PATTERN:
            view = replace(view, shape=(*view.shape, length, length))
        value = view.whole(x).reshape(batch, *[length] * (kind != PATTERN), *view.shape)
        if kind in self._wanted.edits:
            value = called(f"the edit of {name}", self._wanted.edits[kind], value, self._positions)
            x = view.local(value, x)
        if kind in self._wanted.captures:
            self.captured[kind] = value
        return x
