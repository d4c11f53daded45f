"""The search for a plan, and the policy that it follows. No I/O."""
