"""What a batch's provenance records state about the masks beside them."""

from collections.abc import Iterable
from pathlib import Path

from napari_fedcell.io.provenance import ProvenanceRecord
from napari_fedcell.measurement.methods import (
    format_edits_sentence,
    format_model_sentence,
    format_settings_sentences,
    format_volume_sentences,
)
from napari_fedcell.utils.text import format_name_list

MIXED_MODELS_WARNING = "Different models made these masks, so a difference may be theirs and not the cells'"


class MixedModelsWarning(str):
    """The note that more than one model made the masks. Test for it with `isinstance`."""


def get_mixed_model_warnings(records: Iterable[ProvenanceRecord | None]) -> list[str]:
    """One `MixedModelsWarning` if the records name several models, otherwise none."""
    models = {record.model_digest: record.model for record in records if record}
    if len(models) < 2:
        return []
    return [MixedModelsWarning(f"{MIXED_MODELS_WARNING}: {format_name_list(list(models.values()))}.")]


def describe_segmentation(
    records_by_path: dict[Path, ProvenanceRecord | None], corrected_paths: set[Path]
) -> list[str]:
    """Sentences for the methods, or none unless one model and one set of settings made all the masks."""
    records = {path: record for path, record in records_by_path.items() if record}
    if not records or len(records) < len(records_by_path):
        return []
    first, *others = records.values()
    if any((other.model_digest, other.settings) != (first.model_digest, first.settings) for other in others):
        return []
    diameters = {record.diameter for record in records.values() if record.found_cells}
    edited_count = sum(
        path in corrected_paths or not record.matches_masks(path) for path, record in records.items()
    )
    return [
        format_model_sentence(first.model, first.model_digest, version=first.version),
        *format_settings_sentences(first.settings, diameters.pop() if len(diameters) == 1 else None),
        *format_volume_sentences(method for record in records.values() for method in record.volume_methods),
        *format_edits_sentence(edited_count),
    ]
