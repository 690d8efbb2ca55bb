"""Turns a log into its root cause and the fix. `explain.explain` is the way in."""
