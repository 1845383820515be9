"""The training loop, its settings, and the selection and comparison of models."""
