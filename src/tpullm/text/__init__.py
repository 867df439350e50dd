"""Text in and out: prompts, tokenizers and chat templates."""
