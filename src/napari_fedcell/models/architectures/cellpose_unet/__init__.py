"""Cellpose 3's residual U-Net."""
