"""Everything about llama-server: its settings, its builds, its probe and its process."""
