"""Checks of a host: `gather` collects facts, `judge` turns them into findings."""
