"""The demo: segmentation, measurement and federation of sample cells, reported on one page."""
