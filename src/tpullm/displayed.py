"""Gives a class the text and HTML forms of `tpullm.display`, which is imported on first use."""


class Displayed:
    __slots__ = ()

    def __str__(self) -> str:
        from tpullm.display import as_text

        return as_text(self)

    def _repr_mimebundle_(self, **wanted: object) -> dict[str, str]:
        return {"text/plain": str(self)}

    def _repr_html_(self) -> str:
        from tpullm.display import as_html

        return as_html(self)
