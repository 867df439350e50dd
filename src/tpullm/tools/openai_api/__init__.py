"""OpenAI's API: its requests and responses, and the server and the client that carry them."""
