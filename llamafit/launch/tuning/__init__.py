"""`llamafit tune`: times the best plans on the real server, and keeps what that teaches."""
