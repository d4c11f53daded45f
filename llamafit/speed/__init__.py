"""One resolved configuration in, seconds out. No I/O."""
