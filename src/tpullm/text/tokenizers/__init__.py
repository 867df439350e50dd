"""Reads each kind of tokenizer file, and turns text into tokens and back."""
