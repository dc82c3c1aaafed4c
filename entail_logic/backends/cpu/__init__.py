"""The numba back end: an assembler, and an interpreter that runs blocks of rows in SIMD lanes."""
