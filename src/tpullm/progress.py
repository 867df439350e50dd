"""Progress bars, which stay away unless the wait is long enough to notice."""

from tqdm.auto import tqdm


def progress(label: str, total: int, unit: str, *, show: bool = True) -> tqdm:
    return tqdm(
        desc=label, total=total, unit=unit, disable=not show, delay=0.5, miniters=0, dynamic_ncols=True
    )
