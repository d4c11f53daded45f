"""The memory model: computes the bytes that a configuration needs in each place. No I/O."""
