"""Strategies: how accepted updates become the next global model."""
