"""Reading labelled images from a project, or from a directory of images beside their masks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_fedcell.annotation.project import Project, find_project
from napari_fedcell.annotation.windows import Box, list_tiles
from napari_fedcell.datasets.labelled_images import LabelledImage
from napari_fedcell.datasets.pairing import ImageMaskPair, scan_directory
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import GREY_CHANNELS, Channels, Image
from napari_fedcell.io.masks import read_masks
from napari_fedcell.io.provenance import is_unreviewed
from napari_fedcell.io.readers import read_image
from napari_fedcell.models.model import ModelInfo
from napari_fedcell.segmentation.pipeline import describe_channels, select_channels, select_default_channels
from napari_fedcell.segmentation.resampling import SquareGrid
from napari_fedcell.tasks.cells.stack_planes import CalibratedPlane, iter_stack_planes
from napari_fedcell.utils.progress import Progress, ProgressCallback, ignore_progress
from napari_fedcell.utils.text import format_name_list

MAX_TRAINING_PIXELS = 2_000_000_000
MAX_UNCROPPED_PLANE_PIXELS = 6000**2


class CellDatasetLoader:
    """Loads a directory. `warnings` then describes the channels and the excluded files.

    Its `channels` are those requested; else the project's; else those of `model`, if the images have them.
    """

    def __init__(
        self,
        directory: Path,
        channels: Channels = (),
        axes: str | None = None,
        model: ModelInfo | None = None,
    ) -> None:
        self._directory = directory
        self._axes = axes
        self._model = model
        self._has_selected_channels = False
        self._project = find_project(directory)
        self.channels = channels or (self._project.channels if self._project else ())
        self.warnings: list[str] = _describe_exclusions(self._project) if self._project else []

    def load_images(self, progress: ProgressCallback = ignore_progress) -> list[LabelledImage]:
        images: list[LabelledImage] = []
        pixel_count = 0
        for unresampled, pixel_size in (
            self._iter_project_planes(self._project) if self._project else self._iter_planes()
        ):
            images.append(_resample_to_square_pixels(unresampled, pixel_size))
            progress(Progress(len(images), 0, "Reading the labelled images"))
            pixel_count += unresampled.labels.size
            if pixel_count > MAX_TRAINING_PIXELS:
                raise FedcellError(
                    f"{self._directory} holds over {MAX_TRAINING_PIXELS:,} labelled pixels. Use a subset."
                )
        if not images:
            raise FedcellError(
                f"No image in {self._directory} is marked as finished, so nothing can train."
                + "".join(f" {warning}" for warning in self.warnings)
            )
        if not any(image.areas.size for image in images):
            raise FedcellError(f"All masks in {self._directory} are empty. Label some cells first.")
        return images

    def _select_channels(self, first_image: Image, model: ModelInfo) -> None:
        channels = select_channels(first_image, model, self.channels)[0]
        self.channels = () if channels == GREY_CHANNELS else channels  # the lineage already records grey
        names = first_image.channel_labels
        if len(names) > 1:
            description = describe_channels(first_image, channels)
            self.warnings.insert(0, f"Of the channels {', '.join(names)}, it uses {description}.")

    def _get_image_channels(self, image: Image) -> Channels:
        if self._model and not self._has_selected_channels:
            self._select_channels(image, self._model)
            self._has_selected_channels = True
        if self.channels or self._model is None:
            return self.channels
        return select_default_channels(image, self._model)

    def _iter_project_planes(self, project: Project) -> Iterator[CalibratedPlane]:
        for name, image, t, z, labels, region in project.iter_finished_planes():
            channels = self._get_image_channels(image)
            if region is None or region.size <= MAX_UNCROPPED_PLANE_PIXELS:
                yield LabelledImage(name, image.plane(channels, t, z), labels, region), image.pixel_size
                continue
            for number, tile in enumerate(list_tiles(region.shape), start=1):
                if region[tile.slices].any():
                    plane = image.plane(channels, t, z, tile.add_margin(region.shape).slices)
                    crops = _crop_annotation(labels, region, tile)
                    yield LabelledImage(f"{name}_window{number}", plane, *crops), image.pixel_size

    def _iter_planes(self) -> Iterator[CalibratedPlane]:
        for pair in self._find_reviewed_pairs():
            image = read_image(pair.image_path, axes=self._axes)
            shape = image.label_shape
            labels = read_masks(pair.mask_path, shape)
            if labels.shape != shape:
                raise FedcellError(
                    f"{pair.mask_path} measures {_format_shape(labels.shape)}, but its image "
                    f"{pair.image_path.name} measures {_format_shape(shape)}."
                )
            yield from iter_stack_planes(pair.name, image, self._get_image_channels(image), labels)

    def _find_reviewed_pairs(self) -> list[ImageMaskPair]:
        directory = self._directory
        listing = scan_directory(self._directory)
        if not listing.pairs:
            suggestion = f" Did you mean {directory / 'train'}?" if (directory / "train").is_dir() else ""
            raise FedcellError(
                f"{directory} has no pairs of an image and its masks, such as NAME.tif beside "
                f"NAME_masks.tif.{suggestion}"
            )
        unreviewed = dict.fromkeys(pair.mask_path for pair in listing.pairs if is_unreviewed(pair.mask_path))
        if len(unreviewed) == len(listing.pairs):
            raise FedcellError(
                f"All masks in {directory} are predictions that nobody has reviewed. Correct some, or mark "
                "them as finished in napari's 'Annotate and train' panel."
            )
        excluded = {
            "as predictions that nobody has reviewed": list(unreviewed),
            "without masks": listing.images_without_masks,
            "without an image": listing.masks_without_images,
        }
        self.warnings += [
            f"Left out, {reason}: {format_name_list([path.name for path in paths])}."
            for reason, paths in excluded.items()
            if paths
        ]
        return [pair for pair in listing.pairs if pair.mask_path not in unreviewed]


def load_labelled_images(
    directory: Path,
    channels: Channels = (),
    progress: ProgressCallback = ignore_progress,
    axes: str | None = None,
) -> list[LabelledImage]:
    """The finished images of a project, or every pair of image and masks in a plain directory."""
    return CellDatasetLoader(directory, channels, axes).load_images(progress)


def _describe_exclusions(project: Project) -> list[str]:
    drafts = [key.name for key, status in project.get_statuses().items() if status == "draft"]
    warnings = (
        [f"Left out, as drafts that are not marked as finished: {format_name_list(drafts)}."]
        if drafts
        else []
    )
    return project.list_warnings() + warnings


def _crop_annotation(labels: np.ndarray, region: np.ndarray, tile: Box) -> tuple[np.ndarray, np.ndarray]:
    """The labels and the region in the window of `tile`. The margin is context, and is not reviewed."""
    bounds = tile.add_margin(region.shape)
    window_labels = labels[bounds.slices]
    window_region = np.zeros(window_labels.shape, bool)
    window_region[tile.make_relative(bounds).slices] = region[tile.slices]
    return window_labels * np.isin(window_labels, window_labels[window_region]), window_region


def _format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _resample_to_square_pixels(image: LabelledImage, pixel_size: dict[str, float]) -> LabelledImage:
    grid = SquareGrid.from_pixel_size(pixel_size)
    return replace(
        image,
        plane=grid.resample_plane(image.plane),
        labels=grid.resample_labels(image.labels),
        region=None if image.region is None else grid.resample_labels(image.region),
        source_checksum=image.checksum,
    )
