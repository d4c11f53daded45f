"""Plans llama-server's memory for its whole life, then starts it."""

__version__ = "0.1.0"
