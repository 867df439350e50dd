"""Reads the manual's pages for the tests that check them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def program_of(page):
    """Return a page's Python blocks as one program, since they share their variables."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
