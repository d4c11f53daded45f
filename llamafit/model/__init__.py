"""Finds and reads GGUF files, locally or on the hub, for the sizes that determine memory use."""
