"""Fitted weights, and the array operations that apply them and enforce hard rules."""
