"""Colour constants, and the table columns that cells are coloured by."""

import colorsys

from napari_fedcell.measurement import GOLDEN_RATIO_CONJUGATE

PHENOTYPE_COLUMN = "phenotype"
SPINDLE_INDEX_COLUMN = "spindle_index"
CIRCULAR_COLOUR = (0.34, 0.71, 0.91, 1.0)
ELONGATED_COLOUR = (0.90, 0.62, 0.0, 1.0)  # distinguishable with colour-vision deficiency
HIGHLIGHT_COLOUR = (0.2, 1.0, 0.4, 1.0)
UNMEASURED_COLOUR = (0.8, 0.8, 0.8, 1.0)
COLOUR_LEVEL_COUNT = 64


def create_categorical_colormap() -> list[tuple[float, ...]]:
    """Return an RGBA cycle for a labels layer. napari's default has greys, invisible on a greyscale image."""
    hues = [index * GOLDEN_RATIO_CONJUGATE % 1 for index in range(COLOUR_LEVEL_COUNT)]
    return [(0.0, 0.0, 0.0, 0.0), *((*colorsys.hsv_to_rgb(hue, 0.85, 1.0), 1.0) for hue in hues)]
