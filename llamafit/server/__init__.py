"""All that knows llama-server: its flags, its dry run and its process."""
