"""The naive credal classifier."""
