"""The form for the options with which a lab joins a federation."""

import os

from qtpy.QtWidgets import QCheckBox, QDoubleSpinBox, QLineEdit, QSpinBox, QWidget

from napari_fedcell.annotation.store import get_current_project_directory
from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.client.options import ClientOptions
from napari_fedcell.image.image import parse_channels
from napari_fedcell.widgets.common import controls


class JoinForm(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.invite_field = QLineEdit(
            placeholderText="Paste it here",
            toolTip="The invite from whoever runs the server. It is needed once.",
        )
        self.data_directory_field = controls.DirectoryField(
            "The labelled images. Left empty, those that you annotated last."
        )
        self.one_round = QCheckBox(
            "One round only", toolTip="Leave after one round, instead of staying to the end"
        )
        self.stay = QCheckBox(
            "Stay for later rounds",
            toolTip="Stay connected, and train again when a lab has new labelled images",
        )
        self.one_round.toggled.connect(self.stay.setDisabled)
        self.share_name = QCheckBox(
            "Show this lab's name", toolTip="Let the other labs see it on their consent sheets and invites"
        )
        self.independent_files = QCheckBox(
            "Files are independent images",
            toolTip="For differential privacy: names such as img_1 and img_2 are not crops of one image",
        )
        self.channels = QLineEdit(
            placeholderText="as annotated",
            toolTip="The cell channel and perhaps the nuclear one, by number from 0 or by name: 0,1",
        )
        self.threads = QSpinBox(
            maximum=os.cpu_count() or 1, specialValueText="all", toolTip="The most processor threads to use"
        )
        self.hours = QLineEdit(
            placeholderText="any, or 19:00-07:00", toolTip="Train only at this time of day"
        )
        self.max_hours = QDoubleSpinBox(
            maximum=10_000,
            decimals=1,
            suffix=" h",
            specialValueText="no limit",
            toolTip="Leave after this long",
        )
        optional_fields = {
            "Channels": self.channels,
            "Threads": self.threads,
            "Time of day": self.hours,
            "Leave after": self.max_hours,
        }
        self.options = controls.create_collapsible(
            "Channels and limits",
            "What to train on, and when",
            controls.create_form(optional_fields),
            self.independent_files,
            self.share_name,
        )
        fields = {"Invite": self.invite_field, "Images": self.data_directory_field}
        controls.create_column(self, controls.create_form(fields), self.one_round, self.stay, self.options)

    def suggest_directory(self) -> None:
        self.data_directory_field.line_edit.setPlaceholderText(
            str(get_current_project_directory() or "A labelled folder")
        )

    def get_client_options(self) -> ClientOptions:
        data_directory = self.data_directory_field.path or get_current_project_directory()
        if data_directory is None:
            raise FedcellError("Choose a folder of labelled images. Without labels, press Get global model.")
        return ClientOptions(
            data=data_directory,
            invite=self.invite_field.text(),
            channels=parse_channels(self.channels.text()),
            independent_files=self.independent_files.isChecked(),
            share_name=self.share_name.isChecked(),
            one_round=self.one_round.isChecked(),
            stay=self.stay.isChecked(),
            threads=self.threads.value() or None,
            hours=self.hours.text(),
            max_hours=self.max_hours.value() or None,
        )
