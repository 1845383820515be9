"""Which of this lab's images a model has learned from. The checksums identify images, so they stay here.

A record belongs to a lineage step, so it also applies to copies and descendants of the model.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.models.model import LineageStep, ModelInfo
from napari_fedcell.utils.storage import VersionedRecord, get_data_directory


class _TrainingRecord(VersionedRecord):
    fingerprints: frozenset[int]


def read_fingerprints(info: ModelInfo) -> set[int]:
    """The fingerprints of the images that the model or one of its ancestors has learned from."""
    paths = [path for path in map(_get_record_path, info.lineage) if path.exists()]
    return set(info.learned).union(*(_TrainingRecord.read_json(path).fingerprints for path in paths))


def save_fingerprints(info: ModelInfo) -> None:
    """Add `info.learned` to the record of the model's last lineage step."""
    if not (info.learned and info.lineage):
        return
    with suppress(OSError, FedcellError):  # a read-only FEDCELL_HOME must not cost the model
        path = _get_record_path(info.lineage[-1])
        stored = _TrainingRecord.read_json(path).fingerprints if path.exists() else frozenset()
        if not stored.issuperset(info.learned):
            _TrainingRecord(fingerprints=stored.union(info.learned)).write_json(path, private=True)


def _get_record_path(step: LineageStep) -> Path:
    key = hashlib.sha256(f"{step.parent} {step.created.isoformat()}".encode()).hexdigest()
    return get_data_directory() / "training-records" / f"{key}.json"
