"""The use cases: they read the inputs, call the planner and start servers. None prints."""
