"""Several models on one machine: the router, `list`, llama-swap, and the sharing of memory."""
