"""Errors, limits, atomic writes, the worker process, threads and progress reporting."""
