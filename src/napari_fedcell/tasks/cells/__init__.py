"""Cell segmentation: its data, objective and scores, and the baseline networks of the studies."""
