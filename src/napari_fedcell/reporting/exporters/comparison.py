"""The comparison that the exports of a directory show."""

from napari_fedcell.analysis.comparison import ConditionComparison, compare_measurements
from napari_fedcell.measurement.manifest import ExportManifest
from napari_fedcell.measurement.results import Measurements


def compute_comparison(measurements: Measurements, manifest: ExportManifest) -> ConditionComparison | None:
    """Compare with the settings that `manifest` records. None if there are no conditions."""
    if not measurements.has_conditions:
        return None
    record = manifest.record
    return compare_measurements(
        measurements, record.compare_by, replicate=record.replicate, group_by=record.group_by
    )
