"""GGUF files, local or on the hub, and the shapes in them that decide memory."""
