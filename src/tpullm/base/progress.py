"""Progress bars, which stay away unless the wait is long enough to notice. TQDM_DISABLE=1 hides them all."""

import os
import warnings

# In a notebook without ipywidgets it warns, and then draws text bars, which do as well.
with warnings.catch_warnings(action="ignore"):
    from tqdm.auto import tqdm


def progress(label: str, total: int, unit: str, *, show: bool = True, initial: int = 0) -> tqdm:
    hidden = not show or os.environ.get("TQDM_DISABLE", "0") not in ("", "0")
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        disable=hidden,
        delay=0.5,
        miniters=0,
        dynamic_ncols=True,
    )
