"""A broken rule, before it is raised."""

from collections.abc import Iterable
from typing import NamedTuple


class Breach(NamedTuple):
    rule: str
    detail: str
    request_ids: Iterable[str] = ()
    block_ids: Iterable[int] = ()
