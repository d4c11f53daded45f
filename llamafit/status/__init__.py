"""`llamafit status`: what the servers that llamafit started really do, and what follows from it."""
