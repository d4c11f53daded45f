"""The devices and the RAM that a server may use."""
