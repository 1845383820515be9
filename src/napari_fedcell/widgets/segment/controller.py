"""The state and decisions of the Segment panel. It imports neither Qt nor napari."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from napari_fedcell.annotation.volume_corrections import VolumeCorrectionStore
from napari_fedcell.errors import FedcellError
from napari_fedcell.image.image import Image, Pixels
from napari_fedcell.image.projection import project_maximum
from napari_fedcell.models.store import load_model
from napari_fedcell.segmentation.settings import SegmentSettings
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.common.layer_data import (
    LayerData,
    create_image_layer_data,
    create_labels_layer_data,
)
from napari_fedcell.widgets.common.layer_image import (
    ImageLayerSnapshot,
    has_ambiguous_axes,
    stack_nucleus_channel,
)
from napari_fedcell.widgets.common.prediction import PredictionProvenance, get_cell_channel, split_notes
from napari_fedcell.widgets.segment.volume_autosave import VolumeAutosave

if TYPE_CHECKING:
    from napari.layers import Layer

    from napari_fedcell.segmentation.masks import Flows
    from napari_fedcell.widgets.common.cell_layer import CellLayer

THRESHOLD_FIELDS = {"flow_threshold", "cell_threshold", "min_size"}


@dataclass(frozen=True, eq=False)
class SegmentOutput:
    """A finished segmentation, ready to display."""

    source_layer: "Layer"
    source_pixels: Pixels
    """The data of the image layer. Its identity shows whether the layer has changed since."""
    image: Image
    labels_layer_data: LayerData
    replacement_layer_data: list[LayerData]
    """Image layers to display instead of a source layer whose axes or orientation differ from the labels'."""
    projection_layer_data: list[LayerData]
    """Image layers to display above the source layer, if its projection was segmented."""
    flows: "Flows | None"
    provenance: PredictionProvenance
    cell_channel: int | None
    message: str
    empty_text: str
    """Displayed instead of a cell count of 0."""
    autosave: VolumeAutosave | None = None
    """For 3D labels in memory, which then include the stored corrections."""

    @property
    def estimated_diameter(self) -> float | None:
        return self.provenance.diameter if self.provenance.settings.diameter == "auto" else None

    def format_layer_name(self, *, include_channel: bool) -> str:
        if include_channel and self.cell_channel is not None:
            return f"{self.image.name} cells: {self.image.channel_labels[self.cell_channel]}"
        return f"{self.image.name} cells"


class LayerAction(Enum):
    """What happens to the previous labels layer of the same image and channel."""

    MERGE = auto()
    REMOVE = auto()
    HIDE = auto()


def choose_layer_action(previous: "CellLayer") -> LayerAction:
    """Return the action that loses no manual correction."""
    if previous.is_locked:
        return LayerAction.HIDE
    if previous.is_editable_plane:
        return LayerAction.MERGE
    return LayerAction.HIDE if previous.edit_count else LayerAction.REMOVE


class SegmentController:
    """Segments one image at a time, and recomputes its masks when a threshold changes.

    `display_output` puts an output into the viewer, possibly in a further job, then calls `accept_output`.
    """

    def __init__(
        self,
        job_runner: JobRunner,
        get_settings: Callable[[], SegmentSettings],
        display_output: Callable[[SegmentOutput], None],
    ) -> None:
        self.output: SegmentOutput | None = None
        self._job_runner = job_runner
        self._get_settings = get_settings
        self._display_output = display_output

    def start_segmentation(
        self,
        source: ImageLayerSnapshot | None,
        get_model_name: Callable[[], str],
        nuclei: ImageLayerSnapshot | None = None,
        *,
        is_tracked: bool = False,
    ) -> None:
        try:
            if source is None:
                raise FedcellError("Open an image first: press Open…, or drop a file on the viewer.")
            model_name = get_model_name()
            settings = self._get_settings()
        except FedcellError as error:
            return self._job_runner.show_error(error)
        self._job_runner.start_job(
            lambda progress: _segment_snapshot(source, nuclei, model_name, settings, is_tracked, progress),
            self._display_output,
        )

    def accept_output(self, output: SegmentOutput, *, has_corrections: bool = False) -> None:
        """Record that `output` is displayed, then apply any threshold that changed during its job."""
        self.output = output
        suffix = " Your corrections are kept." if has_corrections else ""
        self._job_runner.show_message(output.message + suffix)
        if _get_thresholds(self._get_settings()) != _get_thresholds(output.provenance.settings):
            self.recompute_masks()

    def recompute_masks(self) -> None:
        """Apply the current thresholds to the cached flows, without running the network."""
        if (output := self.output) is None or self._job_runner.is_busy:
            return  # a running job ends in `accept_output`, which compares the thresholds
        if (flows := output.flows) is None:
            return self._job_runner.show_message(
                "Press Segment to apply this to a stack or a very large image."
            )
        settings = output.provenance.settings.model_copy(update=_get_thresholds(self._get_settings()))

        def compute_output(progress: ProgressCallback) -> SegmentOutput:
            from napari_fedcell.segmentation.masks import compute_masks

            return replace(
                output,
                labels_layer_data=create_labels_layer_data(compute_masks(flows, settings)),
                provenance=replace(output.provenance, settings=settings),
            )

        self._job_runner.start_job(compute_output, self._display_output, message=output.message)

    def discard_stale_output(self, selected_pixels: Pixels | None) -> None:
        """Discard the output unless it was computed from `selected_pixels`."""
        if self.output is not None and self.output.source_pixels is not selected_pixels:
            self.output = None
            if not self._job_runner.is_busy:
                self._job_runner.show_message("")


def _get_thresholds(settings: SegmentSettings) -> dict[str, float]:
    return settings.model_dump(include=THRESHOLD_FIELDS)


def _compute_projection(image: Image) -> Image:
    """The projection as an image in memory, so that its corrections are not taken for the stack's."""
    projection = project_maximum(image)
    return replace(
        projection,
        data=np.squeeze(np.asarray(projection.data), image.axes.index("Z")),
        axes=image.axes.replace("Z", ""),
        name=f"{image.name} max",
        path=None,
        channel_paths=(),
    )


def _segment_snapshot(
    source: ImageLayerSnapshot,
    nuclei: ImageLayerSnapshot | None,
    model_name: str,
    settings: SegmentSettings,
    is_tracked: bool,
    progress: ProgressCallback,
) -> SegmentOutput:
    from napari_fedcell.measurement.methods import format_volume_sentences
    from napari_fedcell.segmentation.pipeline import describe_channels, segment_image
    from napari_fedcell.segmentation.sequence_diameter import apply_sequence_diameter

    source_image = source.read_image()
    if has_ambiguous_axes(source_image):
        raise FedcellError(
            f"{source_image.name} has shape {source_image.data.shape} and no axis metadata. "
            "Choose its axes above."
        )
    nucleus_image = nuclei.read_image(source_image.axes) if nuclei else None
    is_projected = settings.project is not None and source_image.get_axis_size("Z") > 1
    if is_projected:
        source_image = _compute_projection(source_image)
        nucleus_image = nucleus_image and _compute_projection(nucleus_image)
    elif not source_image.is_projection:
        settings = settings.model_copy(update={"project": None})
    image = source_image
    if nucleus_image:
        image = stack_nucleus_channel(image, nucleus_image)
        settings = settings.model_copy(update={"channels": (0, 1)})
    model = load_model(model_name, progress)
    frame_settings = apply_sequence_diameter(image, model, settings, progress) if is_tracked else settings
    result = segment_image(image, model, frame_settings, progress=progress)
    channel_text = f" ({describe_channels(image, result.channels)})" if len(image.channel_labels) > 1 else ""
    notes, empty_text = split_notes(result.notes)
    is_aligned = is_projected or source.is_aligned_with(source_image)
    cell_channel = get_cell_channel(source_image, () if nuclei else result.channels)
    autosave = None
    if "Z" in image.label_axes and isinstance(result.labels, np.ndarray):
        store = VolumeCorrectionStore(source_image, source.scene, cell_channel or 0)
        autosave = VolumeAutosave(store, result.labels)
        if autosave.has_restored_corrections:
            notes.append("Your saved corrections are applied.")
    return SegmentOutput(
        source_layer=source.layer,
        source_pixels=source.pixels,
        image=image,
        labels_layer_data=create_labels_layer_data(result.labels),
        replacement_layer_data=[] if is_aligned else create_image_layer_data(source_image, source.scene),
        projection_layer_data=create_image_layer_data(source_image) if is_projected else [],
        flows=result.flows,
        provenance=PredictionProvenance(
            model.info, model.digest, settings, result.diameter, result.volume_methods
        ),
        cell_channel=cell_channel,
        message=" ".join(
            [
                f"Segmented with {model_name}{channel_text}.",
                *format_volume_sentences(result.volume_methods),
                *notes,
            ]
        ),
        empty_text=empty_text,
        autosave=autosave,
    )
