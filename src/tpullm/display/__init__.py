"""The text and HTML forms of an engine, a state, a plan, a step and an output.

`panels.py` decides what is shown, once for both forms. Neither form needs JAX or matplotlib.
"""

from tpullm.display import markup, plain
from tpullm.display.panels import panel_of

__all__ = ["as_html", "as_text"]


def as_text(thing: object) -> str:
    return plain.render(panel_of(thing))


def as_html(thing: object) -> str:
    return markup.render(panel_of(thing))
