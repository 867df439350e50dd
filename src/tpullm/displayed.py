"""Gives a class the text and HTML forms of `tpullm.display`, which is imported on first use."""

from typing import Protocol


class _Printer(Protocol):
    def text(self, text: str) -> None: ...


class Displayed:
    __slots__ = ()

    def __str__(self) -> str:
        from tpullm.display import as_text

        return as_text(self)

    def _repr_pretty_(self, printer: _Printer, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from tpullm.display import as_html

        return as_html(self)
