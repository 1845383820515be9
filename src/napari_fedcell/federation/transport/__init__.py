"""Message transport. No other package imports Flower."""
