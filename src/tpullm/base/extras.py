"""The error for a package that one of tpullm's extras would have installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from tpullm.errors import TpullmError


class MissingExtraError(TpullmError, ImportError):
    """It is an ImportError too, since that is what a program catches around an optional import."""


@contextmanager
def needing_extra(extra: str, user: str) -> Iterator[None]:
    """Name the extra, if an import in this block fails. `user` is what the user asked for."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{user} needs {error.name}: install 'tpullm[{extra}]'") from error
