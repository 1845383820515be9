"""Every JSON record of every release opens without losing a value."""

import json

from stored_archives import RELEASES, unpack_archive

from napari_fedcell.annotation import sources, store, track_corrections
from napari_fedcell.batch.run_record import RunRecord
from napari_fedcell.federation.client import hold_out_record, update_masker
from napari_fedcell.federation.client import state as client_state
from napari_fedcell.federation.privacy import accounting
from napari_fedcell.federation.server import client_registry, history
from napari_fedcell.federation.server.state import ServerConfig
from napari_fedcell.io import nuclei, provenance, tracks
from napari_fedcell.measurement import exclusions, manifest
from napari_fedcell.measurement.design.storage import DesignRecord
from napari_fedcell.models import store as model_store
from napari_fedcell.models import training_record
from napari_fedcell.simulation import arm_results, arm_training, privacy_study, run
from napari_fedcell.tasks import prediction

RECORD_CLASSES = {
    "*fedcell-project*.json": store.ProjectDescription,
    "annotations/*": store.AnnotationEntry,
    "sources/*": sources.PlaneSource,
    "tracks/*": track_corrections._CorrectionsRecord,
    "project-index/*": store._DirectoryRecord,
    "recent-project.json": store._DirectoryRecord,
    "models/index.json": model_store._Index,
    "training-records/*": training_record._TrainingRecord,
    "run.json": RunRecord,
    "*.receipt.json": provenance.ProvenanceRecord,
    "reference.json": provenance._Reference,
    "*.nuclei.json": nuclei.NucleiRecord,
    "*.tracks.json": tracks.TracksRecord,
    "*.exclusions.json": exclusions.ExclusionRecord,
    "design.json": DesignRecord,
    "exports.json": manifest._ManifestRecord,
    "predictions.json": prediction._RunRecord,
    "current.json": client_state._CurrentMembership,
    "membership-*": client_state.Membership,
    "hold-out.json": hold_out_record._HoldOutRecord,
    "sums-of-*": update_masker._CohortRecord,
    "privacy-ledger.json": accounting._LedgerRecord,
    "server.json": ServerConfig,
    "labs.json": client_registry._ClientList,
    "rounds/index.json": history._RoundIndex,
    "study.json": run._StudyRecord,
    "settings.json": run._ArmSettings,
    "result.json": arm_results.ArmResult,
    "spent.json": arm_training.ResourceUsage,
    "privacy/arms/*": privacy_study.PrivacyResult,
}


def iter_values(document, keys=()):
    """Yield each scalar of a JSON document with its keys."""
    if isinstance(document, dict | list):
        for key, value in document.items() if isinstance(document, dict) else enumerate(document):
            yield from iter_values(value, (*keys, key))
    else:
        yield keys, document


def test_every_record_keeps_its_values(stored):
    for path in stored.rglob("*.json"):
        (record_class,) = [RECORD_CLASSES[pattern] for pattern in RECORD_CLASSES if path.match(pattern)]
        rewritten = json.loads(record_class.read_json(path).model_dump_json())
        assert set(iter_values(json.loads(path.read_bytes()))) <= set(iter_values(rewritten)), path


def test_the_latest_archive_has_every_record_at_its_current_version(tmp_path):
    unpack_archive(RELEASES[-1], tmp_path)
    paths = list(tmp_path.rglob("*.json"))
    for pattern, record_class in RECORD_CLASSES.items():
        versions = {json.loads(path.read_bytes())["format_version"] for path in paths if path.match(pattern)}
        assert versions == {record_class.model_fields["format_version"].default}, pattern
