"""The Euclidean projection of scores onto linear bounds, in numba."""
