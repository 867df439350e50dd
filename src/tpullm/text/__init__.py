"""Text in and out: prompts, tokenizers, chats, grammars and images."""
