"""The entries of napari's sample menu."""

from typing import Any

import numpy as np

from napari_fedcell.image.image import Image
from napari_fedcell.widgets.common.layer_data import (
    METADATA_KEY,
    LayerData,
    create_calibration_options,
    create_image_layer_data,
    create_labels_layer_data,
)


def load_bundled_sample() -> list[LayerData]:
    from napari_fedcell.datasets.samples import BUNDLED_IMAGE_CREDIT, load_bundled_image

    return _add_credit(create_image_layer_data(load_bundled_image()), BUNDLED_IMAGE_CREDIT)


def generate_synthetic_sample() -> list[LayerData]:
    from napari_fedcell.io.generated import generate_cells

    pixels, labels = generate_cells(0, shape=(384, 512), style="phase")
    return _create_labelled_layers(
        Image.from_array(pixels, name="Generated cells"), labels, "generated labels"
    )


def generate_time_lapse_sample() -> list[LayerData]:
    from napari_fedcell.datasets.sample_time_lapse import generate_time_lapse

    return _create_labelled_layers(*generate_time_lapse(), "generated labels")


def generate_experiment_sample() -> list[LayerData]:
    """Write the sample experiment into the data directory, and open it in the Experiment panel."""
    import napari
    import tifffile

    from napari_fedcell.datasets.sample_experiment import PIXEL_SIZE_MICROMETRES, write_sample_experiment
    from napari_fedcell.utils.storage import get_data_directory
    from napari_fedcell.widgets.common.controls import open_panel

    directory = get_data_directory() / "sample-experiment"
    write_sample_experiment(directory)
    if viewer := napari.current_viewer():
        open_panel(viewer, "Experiment").open_directory(directory)
    # napari requires a layer. With its file's name, it would defeat blind review.
    pixels = tifffile.imread(directory / "control_rep1_1_GFP.tif")
    pixel_size = dict.fromkeys("YX", PIXEL_SIZE_MICROMETRES)
    return [(pixels, create_calibration_options("YX", pixel_size) | {"name": "Sample field"}, "image")]


def download_labelled_sample() -> list[LayerData]:
    """napari expects the layers on return, so the download runs in a modal dialog."""
    from napari_fedcell.datasets.samples import LABELLED_CELLS_CREDIT, download_labelled_cells
    from napari_fedcell.widgets.common.jobs import run_in_dialog

    sample = run_in_dialog("Downloading labelled cells", download_labelled_cells)
    return (
        _add_credit(_create_labelled_layers(*sample, "published labels"), LABELLED_CELLS_CREDIT)
        if sample
        else []
    )


def _create_labelled_layers(image: Image, labels: np.ndarray, labels_title: str) -> list[LayerData]:
    options: dict[str, Any] = create_calibration_options(image.label_axes, image.pixel_size)
    options["metadata"] = {METADATA_KEY: image.label_axes}
    labels_layer = create_labels_layer_data(labels, name=f"{image.name}: {labels_title}", **options)
    return [*create_image_layer_data(image), labels_layer]


def _add_credit(layer_data: list[LayerData], credit: str) -> list[LayerData]:
    for _, options, _ in layer_data:
        options.setdefault("metadata", {})["credit"] = credit
    return layer_data
