"""The host's side of speculative decoding."""
