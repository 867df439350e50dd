"""Messages and chat templates."""
