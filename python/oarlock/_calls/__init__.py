"""Operators' definitions, and calls that no framework takes part in."""
