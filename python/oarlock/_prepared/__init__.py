"""Patterns and packed weights, which are made once and used in many calls."""
