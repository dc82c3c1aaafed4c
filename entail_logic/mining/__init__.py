"""From a label matrix to rules."""
