"""The state and decisions of the Predict panel. It imports neither Qt nor napari."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from napari_fedcell.errors import FedcellError
from napari_fedcell.models import store
from napari_fedcell.utils.progress import ProgressCallback
from napari_fedcell.utils.text import format_primary_score
from napari_fedcell.widgets.common.job_runner import JobRunner
from napari_fedcell.widgets.common.layer_data import LayerData
from napari_fedcell.widgets.common.model_controller import block_triton_import

if TYPE_CHECKING:
    from napari_fedcell.tasks.prediction import Prediction


class PredictController:
    def __init__(
        self,
        job_runner: JobRunner,
        on_models_changed: Callable[[], None],
        on_prediction: Callable[["Prediction", list[LayerData]], None],
    ) -> None:
        self.model_names_by_title: dict[str, str] = {}
        self.model_name: str | None = None
        self.prediction: Prediction | None = None
        self.input_directory = Path.home()
        self._job_runner = job_runner
        self._on_models_changed = on_models_changed
        self._on_prediction = on_prediction

    def refresh_models(self) -> None:
        """List the models that do not segment cells, newest first. The selection stays if it is listed."""
        try:
            models = [model for model in reversed(store.list_models()) if not model.is_for_cells]
        except FedcellError as error:
            return self._job_runner.show_error(error)
        self.model_names_by_title = {_format_title(model): model.name for model in models}
        if self.model_name not in self.model_names_by_title.values():
            self.model_name = models[0].name if models else None
        self._on_models_changed()

    def select_model(self, name: str) -> None:
        self.model_name = name
        self.refresh_models()

    def add_model(self, path: Path) -> None:
        def import_model(progress: ProgressCallback) -> str:
            model = store.load_model(path)
            if model.info.is_for_cells:
                raise FedcellError(f"{path} segments cells. Add it in the Segment panel.")
            return store.add_model(model, path.stem)

        self._job_runner.start_job(import_model, self.select_model, message=f"Reading {path.name}…")

    def predict_file(self, path: Path) -> None:
        if (model_name := self.model_name) is None:
            self._job_runner.show_error("No model is selected. Press Add… to add a model file.")
            return self._job_runner.clear_message_when(lambda: self.model_name is not None)
        self.input_directory = path.parent
        block_triton_import()

        def run_prediction(progress: ProgressCallback) -> tuple["Prediction", list[LayerData]]:
            from napari_fedcell.tasks.prediction import load_prediction_task

            model = store.load_model(model_name)
            task = load_prediction_task(model)
            if not path.name.lower().endswith(task.input_suffixes):
                raise FedcellError(
                    f"{path} is not a supported input for the model '{model_name}'. "
                    f"Expected one of: {', '.join(task.input_suffixes)}."
                )
            prediction = task.create_predict_function(model, "auto")(path, progress)
            return prediction, prediction.create_layers()

        self._job_runner.start_job(
            run_prediction,
            lambda returned: self._accept_prediction(*returned),
            message=f"Reading {path.name}…",
        )

    def save_prediction(self, output_directory: Path) -> None:
        if prediction := self.prediction:
            self._job_runner.start_job(
                lambda _: prediction.write_files(output_directory),
                lambda _: self._job_runner.show_message(f"Saved in {output_directory}"),
            )

    def _accept_prediction(self, prediction: "Prediction", layer_data: list[LayerData]) -> None:
        self.prediction = prediction
        self._on_prediction(prediction, layer_data)
        _, image_options, _ = layer_data[0]
        self._job_runner.show_message(f"{image_options['name']}: {prediction.summary}")


def _format_title(model: store.StoredModel) -> str:
    score = format_primary_score(model.scores)
    return f"{model.name}, {score}" if score else model.name
