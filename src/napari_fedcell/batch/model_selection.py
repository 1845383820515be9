"""Finding the model that made an output directory's results, so that a resumed batch keeps it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from napari_fedcell.batch.run_record import RunRecord
from napari_fedcell.errors import FedcellError
from napari_fedcell.io.provenance import ProvenanceRecord, get_provenance_path, read_provenance_records
from napari_fedcell.models.model import Model
from napari_fedcell.models.store import list_models, load_model


def load_batch_model(inputs: Iterable[Path], output_directory: Path) -> Model | None:
    """Load the model that segmented `inputs` into `output_directory`, or else the latest one used there.

    Returns None if the directory has no results.
    """
    if not (records := read_provenance_records(output_directory)):
        return None
    input_paths = {
        path
        for input_path in inputs
        for path in (input_path.resolve(), input_path.parent.resolve() / input_path.name)
    }
    input_records = [item for item in records if {Path(item.source), Path(item.source).parent} & input_paths]
    run_record = RunRecord.read_if_valid(output_directory)

    def get_recency(record: ProvenanceRecord) -> tuple[bool, int]:
        path = get_provenance_path(output_directory / f"{record.name}_masks.tif")
        return run_record is not None and run_record.hash == record.model_digest, path.stat().st_mtime_ns

    record = max(input_records or records, key=get_recency)
    for path in _list_model_paths(record.model, records):
        with suppress(FedcellError):
            if (model := load_model(path)).digest == record.model_digest:
                return model
    raise FedcellError(
        f"The results in {output_directory} were made with the model '{record.model}' "
        f"(SHA-256 {record.model_digest[:12]}), which was not found. Name its file to resume, name another "
        "model to replace the results, or choose another output directory."
    )


def _list_model_paths(name: str, records: list[ProvenanceRecord]) -> Iterator[Path]:
    """The files that may hold the model `name`, which may have been renamed."""
    yield from {Path(item.model_path) for item in records if item.model_path and item.model == name}
    stored_models = sorted(list_models(), key=lambda stored: stored.name != name)
    yield from (stored.path for stored in stored_models if stored.path and stored.is_for_cells)
