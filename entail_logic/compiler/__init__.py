"""From logic to an SDD to a graph."""
