"""Files of a model's scores."""
