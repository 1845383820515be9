"""Reads a project's planes for annotation. These functions run on a worker thread."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_fedcell.annotation.project import Project
from napari_fedcell.annotation.records import Annotation, AnnotationStatus, PlaneKey
from napari_fedcell.annotation.store import save_in_memory_image
from napari_fedcell.annotation.windows import PlaneWindow, Point
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Channels, Image, Pixels
from napari_fedcell.io.readers import scene_names
from napari_fedcell.widgets.common import layer_data
from napari_fedcell.widgets.common.prediction import get_cell_channel

UNEDITED_STATUSES = (AnnotationStatus.NEW, AnnotationStatus.PREDICTED)
MAX_ANNOTATED_PLANE_PIXELS = 500_000_000  # the labels of the whole plane are in memory


@dataclass(frozen=True, eq=False)
class LoadedPlane:
    project: Project
    plane_key: PlaneKey
    image: Image
    annotation: Annotation
    scene_names: list[str]
    image_layer_data: list[layer_data.LayerData]  # empty when the viewer already shows the image
    window: PlaneWindow | None = None  # for a very large plane; `annotation` then covers only the window
    outside_layer_data: layer_data.LayerData | None = None  # displays the labels outside `window`


def open_project(directory: Path) -> Project:
    project = Project(directory)
    if not project.file_names:
        raise FedcellError(f"There are no images in {directory}. Subfolders are not searched.")
    project.set_as_current()
    return project


def load_image(
    project: Project, plane_key: PlaneKey, axes: str | None, position: Point | None = None
) -> LoadedPlane:
    """Read a plane together with the layers that display its image. `axes` overrides the file's."""
    if axes:
        project.set_axes(plane_key, axes)
    image = project.open_image(plane_key)
    loaded = load_plane(project, plane_key, image, position)
    channels = resolve_channels(project.channels, image)
    image_layer_data = layer_data.create_image_layer_data(image, plane_key.scene, channels)
    return replace(loaded, image_layer_data=image_layer_data)


def load_plane(
    project: Project, plane_key: PlaneKey, image: Image, position: Point | None = None
) -> LoadedPlane:
    """Read the annotation of a plane of an open image, or of a very large plane's window at `position`."""
    _check_plane_size(image)
    annotation = project.load_annotation(plane_key, image)
    window = None
    outside_layer_data = None
    if is_edited_in_windows(image):
        window = PlaneWindow(annotation, position)
        annotation = window.annotation
        outside_layer_data = layer_data.create_labels_layer_data(window.outside_labels)
    annotation = replace(annotation, labels=layer_data.create_editable_copy(annotation.labels))
    names = scene_names(project.image_directory / plane_key.file)
    return LoadedPlane(project, plane_key, image, annotation, names, [], window, outside_layer_data)


def import_image(
    image: Image,
    indices: dict[str, int],
    channels: Channels,
    cell_channel: int | None,
    labels: Pixels,
    position: Point | None,
) -> LoadedPlane:
    """Open a segmented image in the project of its directory, at the `scene`, `t` and `z` of `indices`.

    A very large plane opens at `position`. Its predicted `labels` are stored first, since no editable
    layer can hold them, unless the project has reviewed labels.
    """
    _check_plane_size(image)
    path = image.path or save_in_memory_image(image)
    project = Project(path.parent)
    plane_key = PlaneKey(file=path.name, **indices)
    if image.path and project.open_image(plane_key).axes != image.axes:
        project.set_axes(plane_key, image.axes)
    _import_channels(project, image, channels, cell_channel)
    if is_edited_in_windows(image) and project.load_annotation(plane_key, image).status in UNEDITED_STATUSES:
        index = tuple(getattr(plane_key, axis.lower()) for axis in image.label_axes[:-2])
        project.save_annotation(plane_key, Annotation(np.asarray(labels[index]), AnnotationStatus.PREDICTED))
    return load_plane(project, plane_key, image, position)


def is_edited_in_windows(image: Image) -> bool:
    return image.get_axis_size("Y") * image.get_axis_size("X") > layer_data.MAX_SINGLE_SCALE_PIXELS


def resolve_channels(channels: Channels, image: Image) -> Channels:
    """The indices of `channels`, or none if the image lacks one: it must open, so that others can be set."""
    try:
        return tuple(image.get_channel_index(channel) for channel in channels)
    except FedcellError:
        return ()


def extract_plane(image: Image, plane_key: PlaneKey, window: PlaneWindow | None = None) -> Image:
    if image.label_axes == "YX" and window is None:
        return image
    indices = {"T": plane_key.t, "Z": plane_key.z}
    slices = dict(zip("YX", window.bounds.slices, strict=True)) if window else {}
    selection = tuple(indices.get(axis, slices.get(axis, slice(None))) for axis in image.axes)
    data = layer_data.to_sliceable_array(image.data)[selection]
    axes = "".join(axis for axis in image.axes if axis not in indices)
    name = f"{image.name} window {window.tile_number}" if window else image.name
    return replace(image, data=data, axes=axes, name=name, path=None, axes_guessed=False)


def _import_channels(project: Project, image: Image, channels: Channels, cell_channel: int | None) -> None:
    """A project holds the labels of one channel, so cells of another must not be mixed in."""
    if not channels and not project.channels:
        return
    project_channel = get_cell_channel(image, resolve_channels(project.channels, image))
    is_other_channel = image.path is not None and cell_channel != project_channel
    if is_other_channel and project.list_edited_planes():
        name = "grey" if project_channel is None else image.channel_labels[project_channel]
        raise FedcellError(
            f"The labels in {project.directory} are for the channel '{name}', and these cells are "
            "from another. Correct them with napari's brush and save the layer, or open the folder and "
            "change its channels."
        )
    if is_other_channel or not project.channels:
        project.set_channels(channels)


def _check_plane_size(image: Image) -> None:
    if image.get_axis_size("Y") * image.get_axis_size("X") > MAX_ANNOTATED_PLANE_PIXELS:
        raise FedcellError(
            f"{image.display_name} is too large to annotate: the limit is "
            f"{MAX_ANNOTATED_PLANE_PIXELS // 10**6} megapixels a plane. Annotate crops of it."
        )
