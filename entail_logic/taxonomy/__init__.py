"""Taxonomies and ontologies, in the shapes that their owners publish."""
