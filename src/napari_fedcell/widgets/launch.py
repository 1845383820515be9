"""Entry points that open the panels: the demo and the File menu."""

import napari

from napari_fedcell.widgets.common.controls import open_panel

PANEL_NAMES = (
    "Segment",
    "Annotate and train",
    "Measure",
    "Track",
    "Experiment",
    "Federation",
    "Lesions and grades",
)
# The sample is one frame, and the titles of six tabs do not fit.
DEMO_PANEL_NAMES = tuple(name for name in PANEL_NAMES if name not in ("Track", "Lesions and grades"))


def create_demo_viewer() -> napari.Viewer:
    """Return a viewer with a sample image, the panels docked, and Segment raised."""
    viewer = napari.Viewer(title="napari-fedcell")
    viewer.open_sample("napari-fedcell", "generated")
    viewer.layers.pop()  # the ground truth, which would cover the prediction
    for name in (*DEMO_PANEL_NAMES, "Segment"):
        open_panel(viewer, name)
    return viewer


def open_demo() -> None:
    """Run the demo's viewer until it is closed."""
    create_demo_viewer()
    napari.run()


def open_microscope_file(viewer: napari.Viewer) -> None:
    """The File menu's entry. It works in the Segment panel, which shows the file's scenes and axes."""
    open_panel(viewer, "Segment").file_opener.prompt_for_file()
