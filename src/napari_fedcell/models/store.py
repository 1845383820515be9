"""The models that this lab has by name, and which of them is the default."""

import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from napari_fedcell.errors import FedcellError, InvalidContentError
from napari_fedcell.models.architectures.cellpose_unet.layout import STANDARD_WIDTHS
from napari_fedcell.models.bioimageio_package import write_package
from napari_fedcell.models.built_in import BUILT_IN_MODELS, DEFAULT_MODEL_NAME, STARTER_MODEL_NAME
from napari_fedcell.models.checkpoint import (
    back_up_existing_model,
    check_model_output,
    is_cellpose3_compatible,
    read_model,
    write_cellpose3_checkpoint,
)
from napari_fedcell.models.model import Model
from napari_fedcell.models.published import CELLPOSE_LICENCE_TEXT, PUBLISHED_MODELS, fetch_published_model
from napari_fedcell.models.training_record import save_fingerprints
from napari_fedcell.utils.naming import find_unused_name
from napari_fedcell.utils.progress import ProgressCallback, ignore_progress
from napari_fedcell.utils.storage import Settings, VersionedRecord, get_data_directory
from napari_fedcell.utils.text import normalise_name

MAX_NAME_LENGTH = 200

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredModel:
    """A line of the model list. `path` is None for a published model that is yet to be fetched."""

    name: str
    origin: str
    scores: dict[str, float]
    path: Path | None
    is_default: bool = False
    licence: str = ""
    is_for_cells: bool = True

    @property
    def is_renamable(self) -> bool:
        return self.name not in BUILT_IN_MODELS and self.name not in PUBLISHED_MODELS

    @property
    def is_removable(self) -> bool:
        return self.name not in BUILT_IN_MODELS and self.path is not None


class _Entry(Settings):
    file_name: str
    digest: str
    origin: str
    scores: dict[str, float]
    is_for_cells: bool = True


class _Index(VersionedRecord):
    format_version: int = 2
    models: dict[str, _Entry] = {}  # noqa: RUF012 (pydantic copies defaults)
    default: str = DEFAULT_MODEL_NAME
    previous: str | None = None


def get_index_path() -> Path:
    """The file that changes whenever a model is added or chosen."""
    return get_data_directory() / "models" / "index.json"


def list_models() -> list[StoredModel]:
    """The built-in models, then the lab's own models from old to new, then Cellpose's. Reads no weights."""
    index = _read_index()
    paths = {name: get_index_path().with_name(entry.file_name) for name, entry in index.models.items()}
    models = [
        StoredModel(model.name, model.description, {}, model.path, licence=model.licence)
        for model in BUILT_IN_MODELS.values()
    ]
    models += [
        StoredModel(name, entry.origin, entry.scores, paths[name], is_for_cells=entry.is_for_cells)
        for name, entry in index.models.items()
        if name not in PUBLISHED_MODELS
    ]
    models += [
        StoredModel(name, published.origin, {}, paths.get(name), licence=CELLPOSE_LICENCE_TEXT)
        for name, published in PUBLISHED_MODELS.items()
    ]
    return [replace(model, is_default=model.name == index.default) for model in models]


def find_model(name: str) -> StoredModel | None:
    """The listed model of this name, in upper or lower case."""
    return next(
        (model for model in list_models() if normalise_name(model.name) == normalise_name(name)), None
    )


def load_model(
    name_or_file: str | Path | Model | None = None, progress: ProgressCallback = ignore_progress
) -> Model:
    """Load a model by its name or from its file.

    Parameters
    ----------
    name_or_file
        A name from `fedcell models list`, a model file or a Cellpose checkpoint. None is the default model.
    progress
        Called while a published model is downloaded, which happens once.

    Returns
    -------
    Model
        The weights and their description, to pass to `segment` or `train`.
    """
    if isinstance(name_or_file, Model):
        return name_or_file
    if name_or_file is None:
        return _load_stored_model(require_model(get_default_model_name()), progress)
    file = Path(name_or_file)
    stored_model = find_model(str(name_or_file))
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on text that is too long for a path)
        return _load_stored_model(stored_model or require_model(str(name_or_file)), progress)
    model = read_verified_model(file)
    if (
        isinstance(name_or_file, str)
        and stored_model
        and stored_model.path
        and read_model(stored_model.path).digest != model.digest
    ):
        raise FedcellError(
            f"'{name_or_file}' is the name of a stored model, and of a file in this directory that holds "
            f"another. Give a whole path: {stored_model.path} or {file.resolve()}"
        )
    return model


def add_model(model: Model, name: str | None = None) -> str:
    """Store a model and return its name, which gets a number if another model has that name."""
    base_name = _sanitise_name(name or model.info.name) or "model"
    save_fingerprints(model.info)
    with _edit_index() as index:
        used_names = {normalise_name(stored_model.name): stored_model.name for stored_model in list_models()}

        def is_used_by_another_model(candidate: str) -> bool:
            used_name = used_names.get(normalise_name(candidate))
            return used_name is not None and not _is_stored_as(index, used_name, model)

        name = find_unused_name(base_name, is_used_by_another_model)
        if normalise_name(name) in used_names:
            return used_names[normalise_name(name)]
        index.models[name] = _write_model(model, name)
    logger.info("Stored the model %s as %r", model.digest[:12], name)
    return name


def rename_model(name: str, new_name: str) -> str:
    """Rename one of the lab's own models and return its new name. Its path and digest are unchanged."""
    if not (new_name := _sanitise_name(new_name)):
        raise FedcellError(f"The new name for '{name}' is empty.")
    with _edit_index() as index:
        stored_model = require_model(name)
        name = stored_model.name
        if not stored_model.is_renamable:
            raise FedcellError(f"'{name}' is a built-in or published model, so it cannot be renamed.")
        if (existing := find_model(new_name)) and existing.name != name:
            raise FedcellError(f"Another model is called '{existing.name}'. Choose another name.")
        path = get_index_path().with_name(index.models[name].file_name)
        _copy_with_name(read_verified_model(path), new_name).write_file(path)
        index.models = {new_name if key == name else key: entry for key, entry in index.models.items()}
        if index.default == name:
            index.default = new_name
        if index.previous == name:
            index.previous = new_name
    return new_name


def import_published_model(name: str, file: Path) -> Model:
    """Take a published model from a file that was fetched by hand."""
    stored_model = require_model(name)
    if stored_model.name not in PUBLISHED_MODELS:
        raise FedcellError(f"'{name}' is not a published model. Add your own with: fedcell models add FILE")
    return _store_published_model(
        stored_model.name, PUBLISHED_MODELS[stored_model.name].read_checkpoint(file)
    )


def export_model(model: Model, file: Path) -> str:
    """Write a model and describe the format. An unknown suffix selects Cellpose 3's for its own U-Net."""
    check_model_output(file)
    back_up_existing_model(file, model)
    suffix = file.suffix.lower()
    if suffix == ".zip":
        write_package(model, file)
        return "a BioImage.IO package"
    is_standard_unet = model.info.widths == STANDARD_WIDTHS and is_cellpose3_compatible(model.info)
    if suffix in (".pt", ".pth") or (suffix != ".safetensors" and is_standard_unet):
        write_cellpose3_checkpoint(model, file)
        return "a checkpoint for Cellpose 3"
    model.write_file(file)
    return "a napari-fedcell model file"


def remove_model(name: str) -> None:
    """Delete a model from the store."""
    with _edit_index() as index:
        stored_model = require_model(name)
        if not stored_model.is_removable:
            raise FedcellError(f"'{stored_model.name}' is not one of the models that were added or fetched.")
        if stored_model.is_default:
            raise FedcellError(f"'{stored_model.name}' is the default model. Choose another one first.")
        if index.previous == stored_model.name:
            index.previous = None
        entry = index.models.pop(stored_model.name)
    get_index_path().with_name(entry.file_name).unlink(missing_ok=True)


def set_default_model(name: str) -> None:
    """Make a listed model the default."""
    with _edit_index() as index:
        if not (selected := require_model(name)).is_for_cells:
            raise FedcellError(
                f"'{selected.name}' does not segment cells, so it cannot be the default. "
                "Give it to 'fedcell predict --model'."
            )
        if selected.name != index.default:
            index.previous = index.default
            index.default = selected.name


def get_default_model_name() -> str:
    return _read_index().default


def get_previous_model_name() -> str | None:
    """The model that was the default before this one."""
    return _read_index().previous


def require_model(name: str) -> StoredModel:
    """The listed model of this name, or an error that says there is none."""
    if stored_model := find_model(name):
        return stored_model
    if os.path.isfile(name):  # noqa: PTH113
        raise FedcellError(f"'{name}' is a file, not a stored model. First run: fedcell models add {name}")
    raise FedcellError(
        f"There is no model and no file called '{name}'. 'fedcell models list' shows the names."
    )


def _load_stored_model(stored_model: StoredModel, progress: ProgressCallback) -> Model:
    if stored_model.name in PUBLISHED_MODELS and not (stored_model.path and stored_model.path.is_file()):
        return _store_published_model(
            stored_model.name, fetch_published_model(PUBLISHED_MODELS[stored_model.name], progress)
        )
    assert stored_model.path is not None
    return read_verified_model(stored_model.path)


def read_verified_model(path: Path) -> Model:
    """Read a model file. One that belongs to the store must have the digest that the index has for it."""
    model = read_model(path, cache=True)
    for built_in in BUILT_IN_MODELS.values():
        if path.resolve() == built_in.path.resolve():
            return model.verify_digest(built_in.digest, f"The model '{built_in.name}' in {path}")
    if path.resolve().parent == get_index_path().resolve().parent:
        for name, entry in _read_index().models.items():
            if entry.file_name == path.resolve().name:
                model.verify_digest(entry.digest, f"The model '{name}' in {path}")
    return model


def _is_intact(path: Path) -> bool:
    try:
        return path.is_file() and bool(read_verified_model(path))
    except InvalidContentError:
        return False


def _store_published_model(name: str, model: Model) -> Model:
    with _edit_index() as index:
        entry = index.models.get(name)
        if entry is None or not _is_intact(get_index_path().with_name(entry.file_name)):
            index.models[name] = _write_model(model, name)
        elif entry.digest != model.digest:
            raise FedcellError(f"The store has another '{name}'. First run: fedcell models remove {name}")
    return _copy_with_name(model, name)


def _is_stored_as(index: _Index, name: str, model: Model) -> bool:
    """Whether the stored model `name` has the weights and the settings of `model`."""
    entry = index.models.get(name)
    if entry is None or entry.digest != model.digest:
        return False
    path = get_index_path().with_name(entry.file_name)
    ignored_fields = {"name", "lineage"}
    return _is_intact(path) and (
        read_model(path).info.model_dump(exclude=ignored_fields)
        == model.info.model_dump(exclude=ignored_fields)
    )


def _write_model(model: Model, name: str) -> _Entry:
    # The random part comes first so that no name, be it CON or ../x, decides where the file goes.
    file_name = f"{uuid.uuid4().hex[:12]}-{re.sub(r'[^A-Za-z0-9]+', '-', name)[:40]}.safetensors"
    _copy_with_name(model, name).write_file(get_index_path().with_name(file_name))
    last = model.info.lineage[-1] if model.info.lineage else None
    return _Entry(
        file_name=file_name,
        digest=model.digest,
        origin=f"{last.description} ({last.created:%Y-%m-%d})" if last else "Added from a file",
        scores=last.scores if last else {},
        is_for_cells=model.info.is_for_cells,
    )


def _sanitise_name(name: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", name)[:MAX_NAME_LENGTH].split())


def _copy_with_name(model: Model, name: str) -> Model:
    return replace(model, info=model.info.model_copy(update={"name": name}))


def _read_index() -> _Index:
    if not get_index_path().exists():
        return _Index()
    index = _Index.read_json(get_index_path())
    return _migrate_version_1(index) if index.format_version == 1 else index


def _migrate_version_1(index: _Index) -> _Index:
    """Keep a default that the user chose, and a stored model whose name a built-in one now has."""
    used_names = set(map(normalise_name, index.models))
    new_names = {
        name: find_unused_name(name, lambda candidate: normalise_name(candidate) in used_names)
        for name in index.models
        if normalise_name(name) == DEFAULT_MODEL_NAME
    }
    # Version 1 also stores 'starter' if no model was selected. Only a selection writes an empty index.
    is_implicit = index.default == STARTER_MODEL_NAME and index.previous is None and bool(index.models)
    return _Index(
        models={new_names.get(name, name): entry for name, entry in index.models.items()},
        default=DEFAULT_MODEL_NAME if is_implicit else new_names.get(index.default, index.default),
        previous=index.previous and new_names.get(index.previous, index.previous),
    )


@contextmanager
def _edit_index() -> Iterator[_Index]:
    """Yield the index and write it back, while other processes wait."""
    from filelock import FileLock

    get_index_path().parent.mkdir(parents=True, exist_ok=True)
    with FileLock(get_index_path().with_suffix(".lock")):
        index = _read_index()
        yield index
        index.write_json(get_index_path())
