"""The Federation panel: join with an invite, watch the rounds, or only download the global model."""

import html
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtWidgets import QTextEdit, QWidget

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.options import ClientResult, ClientStatus
from napari_fedcell.utils.text import format_count, format_duration
from napari_fedcell.widgets.common import controls
from napari_fedcell.widgets.common.jobs import ERROR_STYLE, JobBar
from napari_fedcell.widgets.common.plots import TrainingPlot
from napari_fedcell.widgets.federation.controller import FederationController, PanelState
from napari_fedcell.widgets.federation.form import JoinForm
from napari_fedcell.widgets.federation.report_section import ReportSection

if TYPE_CHECKING:
    import napari


class FederationWidget(controls.Panel):
    """The lab trains in a child process for as long as this panel is open."""

    def __init__(self, napari_viewer: "napari.Viewer") -> None:
        super().__init__(napari_viewer)
        self.job_bar = JobBar()
        self.controller = FederationController(self, self.job_bar)
        self.job_bar.busy_changed.connect(self.controller.set_busy)
        self._create_controls()
        self._create_layout()
        self.show_state(PanelState.IDLE)
        self.on_show()

    def _create_controls(self) -> None:
        controller = self.controller
        create_button = controls.create_button
        self.membership_label = controls.MessageLabel()
        self.form = JoinForm()
        self.join_button = create_button(
            "Join…", "See the plan, then decide whether this lab trains", self.join_federation, main=True
        )
        self.pull_button = create_button(
            "Get global model",
            "Fetch the shared model. With labelled images, also choose this lab's own model.",
            self.pull_model,
        )
        self.consent_view = QTextEdit(readOnly=True, toolTip="What this lab is asked to agree to")
        self.agree_button = create_button(
            "Agree and train", "Take part under this plan", partial(controller.send_consent, True), main=True
        )
        self.decline_button = create_button(
            "Decline", "Do not train. An unused invite stays valid.", partial(controller.send_consent, False)
        )
        self.save_consent_button = create_button(
            "Save…", "Save this sheet as a text file with signature lines", self._save_consent_form
        )
        self.pause_button = create_button("Pause", "Stop training until you resume", self._toggle_pause)
        self.leave_button = create_button(
            "Leave", "End this lab's part, and choose its model", controller.leave_federation
        )
        self.use_button = create_button(
            "", "Make it the model that the other panels use", controller.set_model_as_default
        )
        self.report_section = ReportSection()
        self.report_section.hide()
        self.rounds_label = controls.MessageLabel()
        self.warning_label = controls.MessageLabel()
        self.warning_label.setStyleSheet(ERROR_STYLE)
        self.plot = TrainingPlot()
        self.plot.setToolTip(
            "The score, from 0 to 1, of each round's global model on this lab's held-out images"
        )

    def _create_layout(self) -> None:
        self._join_controls = controls.create_column(
            QWidget(), self.form, controls.create_row(self.join_button, self.pull_button)
        )
        self._consent_controls = controls.create_column(
            QWidget(),
            self.consent_view,
            controls.create_row(self.agree_button, self.decline_button, self.save_consent_button),
        )
        self._run_controls = controls.create_column(
            QWidget(), controls.create_row(self.pause_button, self.leave_button)
        )
        self.add_items(self.membership_label, self._join_controls)
        self.main_layout.addWidget(self._consent_controls, 100)
        self.add_items(
            self.rounds_label,
            self.plot,
            self.warning_label,
            self.job_bar,
            self._run_controls,
            self.use_button,
            self.report_section,
        )
        self.main_layout.addStretch(1)

    def on_show(self) -> None:
        self.form.suggest_directory()

    def join_federation(self) -> None:
        try:
            self.controller.join_federation(self.form.get_client_options())
        except (FedcellError, ValueError, OSError) as error:
            return self.job_bar.show_error(error)
        self.plot.clear_curves()
        self.rounds_label.setText("")
        self.warning_label.setText("")

    def pull_model(self) -> None:
        options = None
        with suppress(FedcellError, ValueError):  # pulling needs no labelled data
            options = self.form.get_client_options()
        self.controller.pull_model(self.form.invite_field.text(), options)

    def show_state(self, state: PanelState) -> None:
        self._join_controls.setVisible(state == PanelState.IDLE)
        self._consent_controls.setVisible(state == PanelState.AWAITING_CONSENT)
        self.job_bar.setVisible(state != PanelState.AWAITING_CONSENT)
        self._run_controls.setVisible(state == PanelState.PARTICIPATING)
        self.use_button.setVisible(self.controller.can_use_model)
        if state != PanelState.IDLE:
            self.report_section.hide()
        if state == PanelState.PARTICIPATING:
            self.form.invite_field.clear()
        if (membership := self.controller.load_membership()) is None:
            self.membership_label.setText(
                "Train one model with other labs. Your images stay on this computer."
            )
        else:
            address = membership.invite.address
            self.membership_label.setText(f"This lab is '{membership.lab}' in the federation at {address}.")
            self.form.invite_field.setPlaceholderText("Only for another federation")

    def show_consent_form(self, text: str) -> None:
        self.consent_view.setHtml(_format_consent_html(text))
        self.plot.hide()

    def show_status(self, status: ClientStatus) -> None:
        self._refresh_pause_button()
        remaining = f", about {format_duration(status.seconds_left)} left" if status.seconds_left else ""
        text = f"{status.round} of {format_count(status.rounds, 'round')} done{remaining}"
        if status.round >= status.rounds:
            text = f"Finished: {text}"
        self.rounds_label.setText(f"{text}\n{status.privacy_budget}".strip())
        self.warning_label.setText(status.warning)
        self.plot.scores = []
        self.plot.score_title = status.score_title
        for round_number, score in status.score_by_round.items():
            self.plot.add_point(min(round_number / status.rounds, 1), None, score)

    def show_result(self, result: ClientResult) -> None:
        if result.model:
            self.form.invite_field.clear()
        if result.report:
            self.report_section.show_report(result.report)
            self.report_section.show()
            self.plot.hide()
            self.form.options.collapse(animate=False)
            controls.scroll_into_view(self.report_section)
        self.use_button.setText("Use it although it scores worse" if result.is_worse else "Use this model")
        self.use_button.setVisible(self.controller.can_use_model)

    def _save_consent_form(self) -> None:
        if path := controls.prompt_for_save_path(self, "Save the consent sheet", Path("consent.txt")):
            try:
                self.controller.save_consent_form(path)
            except FedcellError as error:
                self.warning_label.setText(str(error))  # the job bar is hidden behind the sheet

    def _toggle_pause(self) -> None:
        self.controller.toggle_pause()
        self._refresh_pause_button()

    def _refresh_pause_button(self) -> None:
        self.pause_button.setText("Resume" if self.controller.is_paused else "Pause")


def _format_consent_html(text: str) -> str:
    """Set the lines that are not list items in bold. The text is escaped, since it holds users' names."""
    return "".join(
        f'<p style="margin: 3px 0">{line[2:]}</p>'
        if line.startswith("- ")
        else f'<p style="margin: 8px 0 0 0"><b>{line}</b></p>'
        for line in map(html.escape, filter(None, text.splitlines()))
    )
