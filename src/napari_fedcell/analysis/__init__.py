"""Statistical comparison of conditions."""
