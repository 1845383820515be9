"""`fedcell predict`"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from napari_fedcell.cli import _tasks

if TYPE_CHECKING:
    from napari_fedcell.models.model import Model

UNUSED_MONAI_IMPORTS = (
    *("huggingface_hub", "matplotlib", "requests", "segment_anything", "skimage", "sklearn", "torchvision"),
    *("scipy.ndimage", "scipy.signal", "scipy.sparse", "scipy.spatial", "scipy.stats", "zarr"),
)
"""Optional packages that MONAI imports if they are installed, which triples a command's start."""


def register_command(app: typer.Typer) -> None:
    app.command(hidden=_tasks.IS_HIDDEN)(predict)


def predict(
    inputs: Annotated[
        list[Path], Argument(metavar="FILE_OR_DIR...", help="NIfTI scans, or H&E images and slides.")
    ],
    model: Annotated[str, Option(metavar="NAME_OR_FILE", help="A model for lesions or grading.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the masks, heat maps and tables go.")],
    device: Annotated[str, Option(metavar="auto|cpu|cuda|mps", help="Where the network runs.")] = "auto",
) -> None:
    """Outline brain lesions or grade tissue. For research, not diagnosis."""
    from napari_fedcell.cli._console import show_progress_bar
    from napari_fedcell.models.store import load_model
    from napari_fedcell.tasks.prediction import RESEARCH_DISCLAIMER, predict_files

    loaded_model = load_model(model)
    _preload_libraries(loaded_model)
    with show_progress_bar() as progress:
        failures = predict_files(inputs, out, loaded_model, device, progress, print)
    typer.echo(RESEARCH_DISCLAIMER)
    for failure in failures:
        typer.echo(f"Error: {failure}", err=True)
    raise typer.Exit(1 if failures else 0)


def _preload_libraries(model: "Model") -> None:
    from napari_fedcell.tasks.built_in_specs import SLICE_SPEC, VOLUME_SPEC
    from napari_fedcell.utils.startup import import_without

    if model.info.architecture in (SLICE_SPEC.architecture, VOLUME_SPEC.architecture):
        with suppress(ImportError):  # loading the task reports a missing extra
            import_without("monai", UNUSED_MONAI_IMPORTS)
