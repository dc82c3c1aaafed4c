"""The rule file format: a subset of ProbLog, with statements for weights and metadata."""
