"""Checking, explaining, auditing, evaluating and reporting."""
