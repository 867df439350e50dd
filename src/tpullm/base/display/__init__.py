"""Panels, and their text and HTML forms. Each class that is shown builds its own panel."""

from tpullm.base.display import markup, plain
from tpullm.base.display.parts import Panel


class Displayed:
    __slots__ = ()

    def _panel(self) -> Panel:
        """Return what the text and HTML forms both show, cut to a bounded size."""
        raise NotImplementedError

    def __str__(self) -> str:
        return plain.render(self._panel())

    def _repr_mimebundle_(self, **wanted: object) -> dict[str, str]:
        return {"text/plain": str(self)}

    def _repr_html_(self) -> str:
        return markup.render(self._panel())
