"""The scikit-learn estimators, and the training jobs that are built on them."""
