"""All that knows llama-server: its flags, its probe and its process."""
