"""Image-mask pairing, training samples, and their grouping and splitting."""
