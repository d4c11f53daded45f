"""A model and its settings in, bytes per device out. No I/O."""
