"""The search for the plan with the best score. No I/O."""
