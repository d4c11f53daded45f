"""Screens and JSON. They render what `advice/` and the launch have worked out."""
