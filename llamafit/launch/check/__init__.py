"""Works a real server to its peak, and measures what it takes."""
