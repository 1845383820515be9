"""Cell shape, and the agreement of two label images."""

ELONGATION_THRESHOLD = 3.0
GOLDEN_RATIO_CONJUGATE = 0.618033988749895  # spreads the hues of consecutive labels
REPLICATE_COLUMN = "replicate"
AUTOMATIC_GROUPING = "auto"
NO_GROUPING = "none"
