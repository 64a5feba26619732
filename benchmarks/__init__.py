"""Measures the agent through the interfaces that its users call. docs/performance.md has the method."""
