"""The Python API, which mirrors the commands. docs/reference/api.md has examples."""

import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import (
    Channels,
    Image,
    Pixels,
    check_pixel_size,
    create_isotropic_pixel_size,
    parse_channels,
)
from napari_fedcell.io.channel_files import read_input
from napari_fedcell.io.file_names import is_plain_directory
from napari_fedcell.io.provenance import InputFile
from napari_fedcell.io.readers import read_image, require_explicit_axes, scene_names
from napari_fedcell.measurement import ELONGATION_THRESHOLD, NO_GROUPING, REPLICATE_COLUMN
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import load_model
from napari_fedcell.utils.gui_hints import (
    MODEL_FIELD,
    NO_FIELD,
    NUMBERS_FIELD,
    TEXT_FIELD,
    ImageData,
    LabelsData,
    OptionalImageData,
    OptionalLabelsData,
)
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import validate_model

if TYPE_CHECKING:
    import pandas

    from napari_fedcell.measurement.results import Measurements
    from napari_fedcell.measurement.tracks import TrackedLabels

__all__ = ["compare", "evaluate", "load_model", "measure", "segment", "track", "train"]

FilePath = str | PathLike[str]
ChannelSelection = Sequence[int | str] | int | str | None


class TrackResult(NamedTuple):
    """What `track` returns.

    Attributes
    ----------
    labels : numpy.ndarray or None
        The repaired masks, in which a cell has its `track_id` for life. None for a directory.
    cells : pandas.DataFrame
        One row for each cell in each frame, as in cells.csv.
    tracks : pandas.DataFrame
        One row for each track, as in tracks.csv.
    """

    labels: np.ndarray | None
    cells: "pandas.DataFrame"
    tracks: "pandas.DataFrame"


def segment(
    image: ImageData,
    model: Annotated[str | Path | Model | None, MODEL_FIELD] = None,
    diameter: Annotated[float | str | None, TEXT_FIELD] = "auto",
    *,
    channels: Annotated[ChannelSelection, TEXT_FIELD] = None,
    axes: Annotated[str | None, TEXT_FIELD] = None,
    scene: Annotated[int | None, NO_FIELD] = None,
    pixel_size: Annotated[float | Sequence[float] | None, NUMBERS_FIELD] = None,
    progress: Annotated[ProgressCallback, NO_FIELD] = ignore_progress,
    **options: Annotated[Any, NO_FIELD],
) -> LabelsData:
    """Segment the cells of an array or an image file.

    Parameters
    ----------
    image : array, path or mapping
        An array of shape (Y, X), a stack with any of the axes T, C and Z in the order `axes`, or a file.
        A lazy array is accepted, and so is a file for each channel, as {"GFP": path, "DAPI": path}.
    model : str, Path or Model, optional
        A model's name or file, or a loaded model. By default, the model that was last chosen.
    diameter : float or "auto"
        The typical cell diameter in pixels. "auto" estimates it from this image.
    channels : int, str or sequence, optional
        The cell channel and, optionally, the nucleus channel, by name or by index from 0.
    axes : str, optional
        One letter of "TCZYX" for each axis. Required for a stack that does not state its axes.
    scene : int, optional
        The index of the image, from 0. Required for a file that contains several images.
    pixel_size : float or sequence of float, optional
        In µm per pixel, in place of a file's: one value, or one for each of (Y, X) or (Z, Y, X).
        A Z-stack is segmented in 3D only if its plane spacing is known.
    progress : callable, optional
        Called with events that have `done`, `total` and `message`. It cancels the call by raising
        `napari_fedcell.errors.Cancelled`.
    **options
        `flow_threshold`, `cell_threshold`, `min_size` (an area in pixels), `device`, `volume` ("orthogonal"
        or "stitch") and `project` ("max"), as in the command.

    Returns
    -------
    numpy.ndarray
        int32 labels with the image's shape without the channel axis, or a projected Z. The background is 0.

    Raises
    ------
    FedcellError
        If the image, the model or a setting is invalid.
    """
    from napari_fedcell.segmentation.pipeline import SegmentationNote, segment_image
    from napari_fedcell.segmentation.settings import SegmentSettings

    diameter = "auto" if diameter is None else diameter
    settings = validate_model(
        SegmentSettings, {"diameter": diameter, "channels": _normalise_channels(channels)} | options
    )
    source = _load_image(image, axes, scene)
    source = replace(source, pixel_size=source.pixel_size | _get_pixel_size_by_axis(pixel_size))
    result = segment_image(source, load_model(model, progress), settings, progress=progress)
    for note in result.notes:
        if not isinstance(note, SegmentationNote):
            warnings.warn(note, stacklevel=2)
    return result.labels


def measure(
    masks: LabelsData,
    pixel_size: Annotated[float | Sequence[float] | None, NUMBERS_FIELD] = None,
    *,
    axes: Annotated[str | None, TEXT_FIELD] = None,
    elongation_threshold: float = ELONGATION_THRESHOLD,
    recursive: Annotated[bool, NO_FIELD] = False,
    pattern: Annotated[str | None, NO_FIELD] = None,
    design: Annotated[FilePath | None, NO_FIELD] = None,
    image: OptionalImageData = None,
    nuclei: OptionalLabelsData = None,
    filters: Annotated[Sequence[str] | str, TEXT_FIELD] = (),
) -> "pandas.DataFrame":
    """Measure each cell of a label array, a mask file or a directory of mask files.

    Parameters
    ----------
    masks : array or path
        Integer labels of shape (Y, X), or a stack with the axes `axes`. The background is 0.
    pixel_size : float or sequence of float, optional
        In µm per pixel: one value or, for an array, one for each of (Y, X) or (Z, Y, X). By default a
        file's own calibration is used, and an array is measured in pixels.
    axes : str, optional
        One letter of "TZYX" for each axis. Required for a stack that does not state its axes.
    elongation_threshold : float
        The spindle index (major axis / minor axis) above which a cell is classified as elongated.
    recursive : bool
        Search the subdirectories of `masks`, and read them as CONDITION/REPLICATE/image.
    pattern : str, optional
        What the file names mean, such as "{condition}_rep{replicate}_{field}". Each field becomes a column.
    design : path, optional
        A CSV or Excel table with a row for each image or well, or a plate drawn as a grid. Files and rows
        without a counterpart are named in a warning.
    image : array, optional
        For an array of labels: intensities of the same shape, or with a leading channel axis.
    nuclei : array, optional
        For an array of labels: the labels of the nuclei. Mask files use the NAME_nuclei.tif beside them.
    filters : str or sequence of str, optional
        The ranges of the cells to retain, such as "area=50:2000" or "nucleus_count=1".

    Returns
    -------
    pandas.DataFrame
        One row for each cell. Lengths are in µm and areas in µm² if the pixel size is known, else in pixels.

    Raises
    ------
    FedcellError
        If a file cannot be read, or `axes` or `pixel_size` does not fit the labels.
    """
    from napari_fedcell.measurement.design.assignment import DesignNote
    from napari_fedcell.measurement.filters import apply_filters, parse_filters
    from napari_fedcell.measurement.morphology import measure_cells
    from napari_fedcell.measurement.results import Measurements

    masks, image, nuclei = map(_get_full_resolution, (masks, image, nuclei))
    filters = [filters] if isinstance(filters, str) else filters
    design_options = _collect_design_options(masks, recursive, pattern, design)
    if isinstance(masks, str | PathLike):
        if image is not None or nuclei is not None:
            raise FedcellError("image and nuclei apply to an array. Mask files use the files beside them.")
        result = _measure_mask_files(
            masks,
            pixel_size,
            axes,
            design_options,
            elongation_threshold=elongation_threshold,
            filters=filters,
        )
        for note in result.notes:
            if isinstance(note, DesignNote):
                warnings.warn(note, stacklevel=2)
        return result.cells
    if axes is None and np.ndim(masks) != 2:
        raise FedcellError(
            f"masks has {np.ndim(masks)} dimensions, so axes is required, such as axes='TYX' or 'ZYX'."
        )
    axes = axes or "YX"
    image_axes = f"C{axes}" if image is not None and np.ndim(image) > len(axes) else axes
    cells = measure_cells(
        masks,
        pixel_size=_get_pixel_size_by_axis(pixel_size),
        axes=axes,
        image=None if image is None else Image.from_array(image, image_axes),
        nuclei=nuclei,
        elongation_threshold=elongation_threshold,
    )
    return apply_filters(Measurements(cells, {}), parse_filters(filters)).cells


def track(
    masks: LabelsData,
    pixel_size: Annotated[float | Sequence[float] | None, NUMBERS_FIELD] = None,
    *,
    frame_interval: Annotated[float | None, NUMBERS_FIELD] = None,
    axes: Annotated[str | None, TEXT_FIELD] = None,
    recursive: Annotated[bool, NO_FIELD] = False,
    pattern: Annotated[str | None, NO_FIELD] = None,
    design: Annotated[FilePath | None, NO_FIELD] = None,
    progress: Annotated[ProgressCallback, NO_FIELD] = ignore_progress,
) -> TrackResult:
    """Follow the cells of a label array, a mask file or a directory of mask files through time.

    Parameters
    ----------
    masks : array or path
        Integer labels of shape (T, Y, X) or (T, Z, Y, X). The corrections in a file's project apply.
    pixel_size : float or sequence of float, optional
        In µm per pixel, as for `measure`.
    frame_interval : float, optional
        The seconds between frames. By default a file's own, and without one times are in frames.
    axes : str, optional
        "TYX" or "TZYX", in place of what a file states.
    recursive, pattern, design : optional
        The experiment's design, as for `measure`.
    progress : callable, optional
        As for `segment`.

    Returns
    -------
    TrackResult
        The `labels`, and the tables `cells` and `tracks`. `compare` takes either table.

    Raises
    ------
    FedcellError
        If a file cannot be read, or the masks are not a time-lapse.
    """
    from napari_fedcell.batch.tracks import SequenceTracker
    from napari_fedcell.image.labels import convert_to_labels
    from napari_fedcell.measurement.results import ImageLabels, Measurements

    masks = _get_full_resolution(masks)
    results: list[TrackedLabels] = []
    is_directory = isinstance(masks, str | PathLike) and is_plain_directory(Path(masks))
    tracker = SequenceTracker(frame_interval, on_tracked=None if is_directory else results.append)
    design_options = _collect_design_options(masks, recursive, pattern, design)
    if isinstance(masks, str | PathLike):
        create_reader = partial(tracker.create_reader, progress=progress)
        measurements = _measure_mask_files(
            masks, pixel_size, axes, design_options, create_reader=create_reader, progress=progress
        )
        for note in measurements.notes:
            warnings.warn(note, stacklevel=2)
    else:
        axes = axes or ("TYX" if np.ndim(masks) <= 3 else "TZYX")
        sizes = _get_pixel_size_by_axis(pixel_size)
        check_pixel_size(sizes)
        source = ImageLabels("image", convert_to_labels(masks, axes, "masks"), axes, sizes)
        result = tracker.add_tracks(source, 0, progress=progress)
        measurements = Measurements.from_image_labels(result)
    labels = np.asarray(results[-1].labels, np.int32) if results else None
    return TrackResult(labels, measurements.cells, measurements.compute_tracks())


def compare(
    cells: "pandas.DataFrame",
    column: str = "spindle_index",
    *,
    reference: str | None = None,
    replicate: str = REPLICATE_COLUMN,
    group_by: str | None = None,
    include_border: bool = False,
    figure: FilePath | None = None,
) -> "pandas.DataFrame":
    """Compare each condition with the reference, with the replicate as the unit of analysis.

    Parameters
    ----------
    cells : pandas.DataFrame
        One row for each cell, with a `condition` column, as `measure` returns it or cells.csv stores it.
    column : str
        A numeric column of `cells`.
    reference : str, optional
        The reference condition. By default, one with a name such as "control", else the first by name.
    replicate : str
        The column that identifies independent samples, such as "image" or "well". If the default column is
        absent, the result has differences and no p values, and a warning says so.
    group_by : str, optional
        The column of a second factor, such as "dose". Conditions are compared at each of its levels.
    include_border : bool
        Whether to include the cells that touch the image border.
    figure : path, optional
        A .png, .svg or .pdf file to write the SuperPlot to.

    Returns
    -------
    pandas.DataFrame
        The rows of condition_tests.csv: `difference`, `ci_low`, `ci_high`, `p`, `p_adjusted` and others.

    Raises
    ------
    FedcellError
        If a column or the reference is missing, or there are fewer than two conditions.
    """
    from napari_fedcell.analysis.cell_tables import compare_cell_table
    from napari_fedcell.analysis.tables import build_test_table

    comparison = compare_cell_table(
        cells,
        column,
        reference,
        replicate=replicate,
        group_by=group_by or NO_GROUPING,
        include_border=include_border,
    )
    if comparison.unit is None:
        warnings.warn(
            "There is no p value, because cells has no replicates. Add a 'replicate' column, or pass "
            "replicate='image' if each image is an independent sample.",
            stacklevel=2,
        )
    if figure is not None:
        from napari_fedcell.reporting.figures import save_figure
        from napari_fedcell.reporting.superplot import plot_superplot

        save_figure(plot_superplot(comparison).figure, Path(figure))
    return build_test_table(comparison)


def evaluate(truth: Pixels | FilePath, predicted: Pixels | FilePath) -> dict[str, float]:
    """Score predicted labels against the ground truth.

    Parameters
    ----------
    truth, predicted : array or path
        Two integer label arrays of the same shape, two mask files, or two directories whose files are
        paired by name.

    Returns
    -------
    dict of str to float
        The value of each metric, such as "ap50". For directories, its mean over the images.

    Raises
    ------
    FedcellError
        If a file cannot be read or the shapes differ.
    """
    from napari_fedcell.measurement.evaluation import evaluate_directories, evaluate_pair

    if isinstance(truth, str | PathLike) and isinstance(predicted, str | PathLike) and Path(truth).is_dir():
        evaluation = evaluate_directories(Path(truth), Path(predicted))
        _raise_failures(evaluation.failures)
        return evaluation.mean_scores
    return evaluate_pair(truth, predicted)


def train(
    data: FilePath,
    out: FilePath | None = None,
    model: str | Path | Model | None = None,
    *,
    channels: ChannelSelection = None,
    axes: str | None = None,
    task: str | None = None,
    network: Mapping[str, Any] | None = None,
    stop_event: threading.Event | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Model:
    """Train a model on labelled images.

    Parameters
    ----------
    data : path
        A directory of images with their masks, or a project directory.
    out : path, optional
        The file to write the new model to.
    model : str, Path or Model, optional
        The model to fine-tune. By default, the model that was last chosen.
    channels : int, str or sequence, optional
        The cell channel and, optionally, the nucleus channel, by name or by index from 0.
    axes : str, optional
        One letter of "TCZYX" for each axis, for stacks that do not state their axes.
    task : str, optional
        Start a new network for this task, such as "lesions" or "grading".
    network : mapping, optional
        The settings of that new network.
    stop_event : threading.Event, optional
        Set it, from `progress` or another thread, to end the training and keep the best model so far.
    progress : callable, optional
        Called with events that have `done`, `total` and `message`. It cancels the call by raising
        `napari_fedcell.errors.Cancelled`.
    **options
        Training settings, such as `epochs`, `minutes`, `threads`, `learning_rate`, `seed` and `device`.

    Returns
    -------
    Model
        The new model. The last step of its lineage has its scores on the held-out images.

    Raises
    ------
    FedcellError
        If the data or a setting is invalid, or if training diverges.
    """
    start_time = time.monotonic()  # the imports take seconds
    from napari_fedcell.tasks.initial_model import select_initial_model
    from napari_fedcell.tasks.local_training import create_train_settings, train_on_directory
    from napari_fedcell.training.budget import TimeBudget

    initial_model = select_initial_model(
        task, model is not None, network or {}, lambda: load_model(model, progress)
    )
    settings = create_train_settings(initial_model, **options)
    return train_on_directory(
        Path(data),
        initial_model,
        settings,
        budget=TimeBudget(start_time, settings.minutes, stop_event),
        output_path=None if out is None else Path(out),
        channels=_normalise_channels(channels),
        axes=axes,
        progress=progress,
    ).model


def _get_full_resolution(pixels: Pixels) -> Pixels:
    """The first level of a multiscale layer's data, which NumPy would convert to its smallest level."""
    return pixels[0] if hasattr(type(pixels), "shapes") else pixels


def _load_image(
    image: Pixels | FilePath | Mapping[str, FilePath], axes: str | None, scene: int | None
) -> Image:
    if isinstance(image, Mapping):
        if not image or not all(isinstance(path, str | PathLike) for path in image.values()):
            raise FedcellError("An image that is a mapping needs a file path for each channel name.")
        files = tuple((str(channel), Path(path)) for channel, path in image.items())
        return read_input(InputFile(files[0][1], files), axes=axes, scene=scene or 0)
    if isinstance(image, list | tuple):
        raise FedcellError("segment takes one image, not a list. Call it for each image.")
    if not isinstance(image, str | PathLike):
        wrapped = Image.from_array(_get_full_resolution(image), axes)
        require_explicit_axes(wrapped)
        return wrapped
    if scene is None and (scene_count := len(scene_names(Path(image)))) > 1:
        raise FedcellError(
            f"{image} holds {scene_count} images. Choose one with scene=0 to scene={scene_count - 1}."
        )
    return read_image(Path(image), axes=axes, scene=scene or 0)


def _collect_design_options(
    masks: Pixels | FilePath, recursive: bool, pattern: str | None, design: FilePath | None
) -> dict[str, Any]:
    """The design's arguments for `measure_files`. They are an error if `masks` is an array."""
    if (recursive or pattern or design) and not isinstance(masks, str | PathLike):
        raise FedcellError("recursive, pattern and design apply to mask files, and masks is an array.")
    return {"recursive": recursive, "pattern": pattern, "design": None if design is None else Path(design)}


def _measure_mask_files(
    path: FilePath,
    pixel_size: float | Sequence[float] | None,
    axes: str | None,
    design_options: Mapping[str, Any],
    **options: Any,
) -> "Measurements":
    """`measure_files` for one file or directory, where any failure raises."""
    from napari_fedcell.measurement.mask_files import measure_files

    measurements = measure_files(
        [Path(path)], pixel_size=_get_file_pixel_size(pixel_size), axes=axes, **design_options, **options
    )
    _raise_failures(measurements.failures)
    return measurements


def _get_file_pixel_size(pixel_size: float | Sequence[float] | None) -> float | None:
    spacings = [] if pixel_size is None else np.ravel(pixel_size).tolist()
    if len(spacings) > 1:
        raise FedcellError("Give one pixel size for mask files, or none to use their own.")
    return spacings[0] if spacings else None


def _get_pixel_size_by_axis(pixel_size: float | Sequence[float] | None) -> dict[str, float]:
    spacings = [] if pixel_size is None else np.ravel(pixel_size).tolist()
    if len(spacings) == 1:
        return create_isotropic_pixel_size(spacings[0])
    return dict(zip("XYZ", spacings[::-1], strict=False))


def _normalise_channels(selection: ChannelSelection) -> Channels:
    if selection is None or isinstance(selection, str):
        return parse_channels(selection)
    channels = np.array(selection, object, ndmin=1)
    return tuple(channel if isinstance(channel, str) else int(channel) for channel in channels)


def _raise_failures(failures: list[str]) -> None:
    if failures:
        raise FedcellError("\n".join(failures))
