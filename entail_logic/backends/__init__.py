"""Ways to run a compiled graph."""
