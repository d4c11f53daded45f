"""The speed model: estimates how long a configuration takes for a turn. No I/O."""
