"""The pipeline from scores to results and decisions, and the public classes around it."""
