"""Who runs in a step, and which KV blocks they hold. Pure Python."""
