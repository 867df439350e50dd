"""MOVED."""

from tpullm.batch.interventions import (  # noqa: F401
    EMBED,
    EXPERTS,
    FINAL_NORM,
    PATTERN,
    RESID_POST,
    RESID_PRE,
    TracedFunction,
    depth_of,
    layer_and_kind,
    matching,
    one_each,
    site_name,
)
