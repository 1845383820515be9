"""The two networks that a cell study compares Cellpose with."""
