"""Labels and scores in memory, and the alignment of their rows and columns."""
