"""The Experiment panel: from raw files to the figure, with the design and a review between them."""
