"""The GPUs, the CPU and the RAM that a server may use."""
