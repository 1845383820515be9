"""The view of the Lesions and grades panel."""

import html
from typing import TYPE_CHECKING

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel

from napari_fedcell.utils.extras import format_install_command, has_research_tasks
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.jobs import JobBar
from napari_fedcell.widgets.common.layer_data import LayerData
from napari_fedcell.widgets.common.layers import add_layers
from napari_fedcell.widgets.predict.controller import PredictController

if TYPE_CHECKING:
    import napari

    from napari_fedcell.tasks.prediction import Prediction


class PredictWidget(controls.Panel):
    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__(napari_viewer)
        self.job_bar = JobBar()
        self.controller = PredictController(self.job_bar, self._show_models, self._show_prediction)
        self.model_box = controls.create_combo_box("A model that 'fedcell train' or a federation has made")
        self.model_box.activated.connect(lambda: self.controller.select_model(self.model_box.currentData()))
        add_button = controls.create_button("Add…", "Add a model from a file", self._prompt_for_model)
        self.apply_button = controls.create_button(
            "Apply to a file…", "A NIfTI scan, or an H&E image or slide", self._prompt_for_input, main=True
        )
        self.save_button = controls.create_button(
            "Save…", "Write the mask, or the tiles' grades", self._prompt_for_output_directory
        )
        self.save_button.hide()
        self.legend = QLabel(textFormat=Qt.TextFormat.RichText)
        self.install_label = controls.MessageLabel()
        self.install_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.add_items(
            controls.MessageLabel("Outline brain lesions, or grade H&E tissue. For research, not diagnosis."),
            self.install_label,
            controls.create_row(QLabel("Model"), self.model_box, add_button, stretch=1),
            self.apply_button,
            self.job_bar,
            self.legend,
            self.save_button,
        )
        self.main_layout.addStretch()
        if not has_research_tasks():
            command = format_install_command("lesions,grading")
            self.install_label.setText(f"This panel needs the 'lesions' or the 'grading' extra. {command}")
        self.controller.refresh_models()

    def on_show(self) -> None:
        self.controller.refresh_models()

    def _show_models(self) -> None:
        items = self.controller.model_names_by_title
        controls.set_combo_items(
            self.model_box, items or {"None yet: add one": None}, self.controller.model_name
        )
        self.apply_button.setEnabled(bool(items))

    def _show_prediction(self, prediction: "Prediction", layer_data: list[LayerData]) -> None:
        layer = add_layers(self.viewer, layer_data)[-1]
        labels, options, _ = layer_data[-1]
        is_volume = labels.ndim == 3
        layer.editable = is_volume  # Save writes an edited lesion mask, but not edited grades
        if is_volume and labels.any():
            self.viewer.dims.set_point(0, labels.sum((1, 2)).argmax() * options["scale"][0])
        self.viewer.reset_view()
        entries = [
            f'<font color="{colour}">■</font> {html.escape(name)}'
            for name, colour in prediction.legend.items()
        ]
        self.legend.setText("<br>".join(entries))
        self.save_button.show()

    def _prompt_for_model(self) -> None:
        if path := controls.prompt_for_file(self, "Add a model", "*.safetensors"):
            self.controller.add_model(path)

    def _prompt_for_input(self) -> None:
        if path := controls.prompt_for_file(self, "Choose a scan, image or slide"):
            self.controller.predict_file(path)

    def _prompt_for_output_directory(self) -> None:
        if directory := controls.prompt_for_directory(
            self, "Save the results in", self.controller.input_directory
        ):
            self.controller.save_prediction(directory)


def open_predict_panel(viewer: "napari.Viewer") -> PredictWidget:
    return controls.open_panel(viewer, "Lesions and grades")
