"""Which parts of the lab's images train in a federation, so that they never validate a global model."""

from pathlib import Path

from napari_fedcell.datasets.labelled_images import MAX_VALIDATION_IMAGES
from napari_fedcell.datasets.strips import Strip
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.federation.client.state import get_federation_directory, get_transmission_log
from napari_fedcell.models.model import ModelInfo
from napari_fedcell.models.training_record import read_fingerprints
from napari_fedcell.tasks.dataset_split import DatasetSplit, load_dataset_split
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.storage import VersionedRecord


class _HoldOutRecord(VersionedRecord):
    strips: dict[int, Strip | None]
    """By the checksum of a training image. None if all of the image trains."""


def load_federated_split(
    options: ClientOptions, info: ModelInfo, progress: ProgressCallback, *, is_private: bool = False
) -> DatasetSplit:
    """Split `options.data` consistently with the lab's earlier splits, and record this one.

    With `is_private`, only strips are held out: the choice of whole images depends on the other images.
    """
    path = _get_record_path()
    recorded = _HoldOutRecord.read_json(path).strips if path.exists() else {}
    split = load_dataset_split(
        options.data,
        info.model_copy(update={"learned": tuple(recorded)}),
        options.channels,
        options.axes,
        progress,
    )
    if is_private:
        split.discard_validation()
    local_steps = tuple(step for step in info.lineage if step.kind != "federated")
    is_federated = len(local_steps) < len(info.lineage)
    if not (is_federated and _has_sent_unrecorded_updates()):
        fingerprints = read_fingerprints(info.model_copy(update={"lineage": local_steps}))
        split.hold_out_regions(recorded | dict.fromkeys(fingerprints))
    if is_private:
        split.validation = split.validation[:MAX_VALIDATION_IMAGES]
    _HoldOutRecord(strips={**recorded, **split.get_training_strips()}).write_json(path, private=True)
    return split


def _has_sent_unrecorded_updates() -> bool:
    """Release 0.1.0 trained on all cells of a small lab, and wrote no record."""
    if _get_record_path().exists():
        return False
    return any(entry["event"] == "update" for entry in get_transmission_log().read_entries())


def _get_record_path() -> Path:
    return get_federation_directory() / "hold-out.json"
