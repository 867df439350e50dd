"""`tpullm doctor` and `tpullm info`, which examine the device at hand. Importing these imports JAX."""
