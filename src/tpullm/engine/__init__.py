"""The engine that users hold. Start with `Engine.step` in engine.py."""
