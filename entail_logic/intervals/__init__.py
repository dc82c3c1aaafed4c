"""Bounds and decisions when each input is an interval."""
