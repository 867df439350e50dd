"""tpullm."""
