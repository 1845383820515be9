"""The selection of a cell model. It is the store's default, which all panels and the command line share."""

import sys
from collections.abc import Callable
from pathlib import Path

from napari_fedcell.errors import FedcellError
from napari_fedcell.models import store
from napari_fedcell.models.built_in import DEFAULT_MODEL_NAME
from napari_fedcell.models.card import format_model_card
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.text import format_primary_score
from napari_fedcell.widgets.common.job_runner import JobRunner


class ModelController:
    """Mirrors the model store, and calls `on_change` after the list or the selection has changed."""

    def __init__(self, job_runner: JobRunner, on_change: Callable[[], None]) -> None:
        self.models: dict[str, store.StoredModel] = {}
        self.selected_model: store.StoredModel | None = None
        self.previous_name: str | None = None
        self._job_runner = job_runner
        self._on_change = on_change
        self._index_content: bytes | None = None

    def get_selected_name(self) -> str:
        """Return the name of the model to run. A model that is not downloaded is an error, not a fallback."""
        self.poll_store()
        if (model := self.selected_model) is None:
            raise FedcellError(self._job_runner.message)
        if model.path is None:
            raise FedcellError(f"Press Download to fetch {model.name}, or choose another model.")
        block_triton_import()
        return model.name

    def poll_store(self) -> None:
        """Refresh if another panel or process has changed the store's index."""
        if _read_store_index() != self._index_content:
            self.refresh_models()

    def refresh_models(self) -> None:
        self._index_content = _read_store_index()
        try:
            models = {model.name: model for model in store.list_models() if model.is_for_cells}
            default_name = store.get_default_model_name()
            self.previous_name = store.get_previous_model_name()
        except FedcellError as error:
            return self._job_runner.show_error(error)
        self.models = models
        self.selected_model = models.get(default_name) or next(iter(models.values()))
        self._on_change()

    def select_model(self, name: str) -> None:
        """Select a listed model. It becomes the default only once it is downloaded."""
        self._job_runner.show_message("")
        if self.models[name].path:
            return self._set_default_model(name)
        self.selected_model = self.models[name]
        self._on_change()

    def restore_previous_model(self) -> None:
        if name := store.get_previous_model_name():
            self._set_default_model(name)

    def download_model(self) -> None:
        if model := self.selected_model:
            self._job_runner.start_job(
                lambda progress: store.load_model(model.name, progress),
                lambda _: self._set_default_model(model.name),
            )

    def add_model_file(self, path: Path) -> None:
        block_triton_import()

        def import_model(progress: ProgressCallback) -> str:
            model = store.load_model(path, progress)
            if not model.info.is_for_cells:
                raise FedcellError(f"{path} is not a model for cells.")
            return store.add_model(model)

        self._job_runner.start_job(import_model, self._set_default_model, message=f"Reading {path.name}…")

    def load_model_card(self, model: store.StoredModel, on_done: Callable[[str], None]) -> None:
        self._job_runner.start_job(
            lambda progress: format_model_card(store.load_model(model.name, progress), model.licence), on_done
        )

    def rename_model(self, name: str, new_name: str) -> None:
        self._job_runner.start_job(
            lambda _: store.rename_model(name, new_name), lambda _: self.refresh_models(), message="Renaming…"
        )

    def export_model(self, name: str, path: Path) -> None:
        block_triton_import()
        self._job_runner.start_job(
            lambda progress: store.export_model(store.load_model(name, progress), path),
            lambda description: self._job_runner.show_message(f"Wrote {path}, {description}."),
            message="Exporting…",
        )

    def delete_model(self, name: str) -> None:
        """Delete a model. If it is the default, the previous default replaces it."""

        def remove_from_store(_: ProgressCallback) -> None:
            if store.get_default_model_name() == name:
                store.set_default_model(store.get_previous_model_name() or DEFAULT_MODEL_NAME)
            store.remove_model(name)

        self._job_runner.start_job(remove_from_store, lambda _: self.refresh_models(), message="Deleting…")

    def _set_default_model(self, name: str) -> None:
        try:
            store.set_default_model(name)
        except (FedcellError, OSError) as error:
            self._job_runner.show_error(error)
        self.refresh_models()


def format_model_title(model: store.StoredModel) -> str:
    if model.path is None:
        return f"{model.name} (to download)"
    return f"{model.name} ({format_primary_score(model.scores)})" if model.scores else model.name


def format_model_description(model: store.StoredModel) -> str:
    if model.path is None:
        return f"{model.origin}. {model.licence}"
    return f"{model.origin}, {format_primary_score(model.scores)}" if model.scores else model.origin


def block_triton_import() -> None:
    """Cellpose-SAM imports Triton, whose LLVM crashes a process that has loaded Mesa's LLVM.

    PyTorch treats Triton as optional.
    """
    if (
        sys.platform == "linux"
        and "triton" not in sys.modules
        and b"libLLVM" in Path("/proc/self/maps").read_bytes()
    ):
        sys.modules["triton"] = None  # type: ignore[assignment]


def _read_store_index() -> bytes:
    try:
        return store.get_index_path().read_bytes()
    except OSError:
        return b""
